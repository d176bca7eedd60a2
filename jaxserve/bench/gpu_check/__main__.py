import sys

from jaxserve.bench.gpu_check.driver.command import main

sys.exit(main())
