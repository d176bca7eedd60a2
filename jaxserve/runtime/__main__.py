from jaxserve.runtime.process import Starter, main


def _load_starter() -> Starter:
    from jaxserve.runtime.execution.executables import prepare_to_link_kernels
    from jaxserve.runtime.startup.devices import nvidia_driver
    from jaxserve.runtime.startup.startup import start

    if nvidia_driver() is not None:
        prepare_to_link_kernels()
    return start


main(_load_starter)
