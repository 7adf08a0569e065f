"""All code that runs in a target. It uses the standard library alone, and never imports envbuilder."""
