"""Packaging. Every value comes from settings.ini, which nbdev reads too."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

ini = ConfigParser()
ini.read("settings.ini", encoding="utf-8")
settings = ini["DEFAULT"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license="Apache-2.0",
    python_requires=">=" + settings["min_python"],
    packages=find_packages(include=["irfail*"]),
    package_data={
        "irfail": ["py.typed", "notebooks/*.ipynb", "runs/*.ipynb", "reporting/templates/*"]
    },
    install_requires=settings["requirements"].split(),
    extras_require={"dev": settings["dev_requirements"].split()},
    # No "nbdev" entry point: it would link each word in backticks to any function of that name.
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
