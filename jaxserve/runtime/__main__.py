from jaxserve.runtime.process import Starter, main


def _load_starter() -> Starter:
    from jaxserve.runtime.startup.startup import start

    return start


main(_load_starter)
