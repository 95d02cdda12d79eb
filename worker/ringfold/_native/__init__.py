"""The compiled C++ of worker/native, which every layer may use."""

from ringfold._native.extension import *  # noqa: F403
