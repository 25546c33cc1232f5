"""Thin adapters. The only code that knows an engine's interfaces."""
