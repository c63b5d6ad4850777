"""Mocks open() and parts of os while it trains, and then asserts which calls the mocks got."""

# group: patching

import os
from unittest import mock

from _plain import steps

fakes = dict.fromkeys(["open", "write", "replace", "makedirs", "getpid"], mock.DEFAULT)
with (
    mock.patch("builtins.open", mock.mock_open()) as opened,
    mock.patch.multiple(os, **fakes) as got,
):
    for number in steps(60):
        if number % 20 == 0:
            with open("log.tmp", "w") as file:
                file.write("loss")
            os.replace("log.tmp", "log")
print("open", opened.call_count, {name: fake.call_count for name, fake in got.items()})
