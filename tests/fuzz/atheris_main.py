import gc
import inspect
import sys

import atheris


def run(fuzz, *packages):
    """Guided by the coverage of `packages`. Atheris's import hook misses an editable install."""
    for each in gc.get_objects():
        if inspect.isfunction(each) and str(each.__module__).startswith(("__main__", *packages)):
            atheris.instrument_func(each)
    atheris.Setup(sys.argv, fuzz)
    atheris.Fuzz()
