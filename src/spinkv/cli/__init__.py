"""Arguments in, tables out. Each command imports torch only when it runs."""
