"""Scripts that the environment's own Python runs, on a host and in an image build alike.

They import the standard library, each other and the stack, never envbuilder, and they run on Python 3.8.
A change here that changes what is built must raise RECIPE_VERSION in lock/model.py.
"""
