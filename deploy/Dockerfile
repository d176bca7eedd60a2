# From the repository's root: docker build -f deploy/Dockerfile -t jaxserve .
# JAX's wheels bring CUDA's libraries, and the container runtime brings the driver, so the base needs neither.
FROM python:3.12-slim

# cuda12 needs driver 525 or later, and cuda13 needs 580.
ARG EXTRA=cuda12

WORKDIR /src
# The dependencies take gigabytes, so they get a layer that a change to the source leaves alone.
COPY pyproject.toml ./
RUN pip install --no-cache-dir "uv>=0.9,<1" \
    && uv pip install --system --no-cache --compile-bytecode -r pyproject.toml --extra "$EXTRA"
COPY README.md LICENSE hatch_build.py ./
COPY jaxserve jaxserve
RUN uv pip install --system --no-cache --compile-bytecode --no-deps .

RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache jaxserve \
    && install -d -o jaxserve -g jaxserve /cache
USER 10001:10001
WORKDIR /cache
ENV HOME=/cache \
    HF_HOME=/cache/huggingface \
    JAXSERVE_CACHE_DIR=/cache/jaxserve \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache

EXPOSE 8000
# The port opens only once the model is downloaded and compiled.
HEALTHCHECK --start-period=30m --interval=10s --timeout=5s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["jaxserve", "serve", "--host", "0.0.0.0"]
