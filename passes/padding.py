"""Placeholder."""


def remove_padding(module, journal):
    pass
