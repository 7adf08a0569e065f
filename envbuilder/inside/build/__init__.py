"""Builders of wheels, which the environment's own Python runs: `python INSIDE build.NAME JOB SOURCE OUT`.

JOB is a JSON file with the plan's entry for the package, and `jobs`. SOURCE is the project, which is changed.
A change here that changes what is built must raise RECIPE_VERSION in lock/model.py.
"""
