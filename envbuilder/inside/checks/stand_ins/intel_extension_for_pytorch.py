"""Empty. DeepSpeed before 0.14.1 imports this to run on a CPU, and uses nothing of it over gloo."""
