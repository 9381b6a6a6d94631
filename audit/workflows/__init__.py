"""The order of each job: collect, judge, report."""
