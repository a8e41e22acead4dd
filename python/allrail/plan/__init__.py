"""Planning: pure functions from every rank's device table and probe results to rails.

Every rank runs them on the same input, so all compute the same plan or the same error.
"""
