"""Every Python process with this folder on its path gets the stand-in for NVIDIA's driver."""

import os

import driver

driver.install(os.environ["STAND_IN_LIBCUDA"])
