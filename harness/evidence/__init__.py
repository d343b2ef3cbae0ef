"""This package holds the commands' work of showing and testing runs: check, drill, reproduce, report and doctor."""
