"""Checking that a call is refused, and with which words."""

import numpy as np
import pytest


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def assert_refused(kind, phrases, function, /, *arguments, **keywords):
    """Twice, since a refusal must leave nothing behind that changes the next call."""
    for _ in range(2):
        with pytest.raises(kind) as caught:
            function(*arguments, **keywords)
        message = str(caught.value)
        assert caught.type is kind
        assert message.startswith(function.__name__)
        assert [phrase for phrase in phrases if phrase not in message] == [], message
