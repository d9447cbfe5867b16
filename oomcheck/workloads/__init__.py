"""The kinds of job that a config can name, each as a workload for the analysis, with its searches and remedies."""
