import sys

from jaxserve.bench.gpu_check.parts import main

sys.exit(main())
