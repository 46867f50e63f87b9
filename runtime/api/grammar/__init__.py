"""Turns schemas and regexes into grammars, and checks them before a request is admitted."""
