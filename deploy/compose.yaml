# JAXSERVE_API_KEY=... MODEL=... docker compose -f deploy/compose.yaml up
# Every port is published on this machine's loopback alone.
name: jaxserve

services:
  jaxserve:
    image: jaxserve
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: ["${MODEL:-Qwen/Qwen3-4B}", "--max-model-len=auto", "--shutdown-timeout=30"]
    stop_grace_period: 45s  # Longer than --shutdown-timeout, or Docker kills the streams that are still finishing.
    restart: unless-stopped
    environment:
      JAXSERVE_API_KEY: ${JAXSERVE_API_KEY:?Set JAXSERVE_API_KEY to the key that clients must send.}
      HF_TOKEN:  # Passed on if it is set, for gated models.
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  open-webui:
    image: ghcr.io/open-webui/open-webui:v0.12.4
    restart: unless-stopped
    environment:
      OPENAI_API_BASE_URL: http://jaxserve:8000/v1
      OPENAI_API_KEY: ${JAXSERVE_API_KEY}
      ENABLE_OLLAMA_API: "false"
    ports: ["127.0.0.1:3000:8080"]
    volumes: ["open-webui:/app/backend/data"]
    depends_on:
      jaxserve:
        condition: service_healthy

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets: [api_key]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # As a viewer.
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/jaxserve.json
    ports: ["127.0.0.1:3001:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/jaxserve.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/jaxserve.json:ro
    depends_on: [prometheus]

secrets:
  api_key:
    environment: JAXSERVE_API_KEY

volumes:
  cache:
  open-webui:
  prometheus:
