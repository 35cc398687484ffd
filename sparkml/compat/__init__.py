"""Every use of another library's private parts, each with its reason.

tests/compat has a test for each, which fails once the library no longer needs it.
"""
