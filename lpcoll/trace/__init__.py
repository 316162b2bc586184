"""`python -m lpcoll.trace`: merge and explain the files that `LPCOLL_TRACE` leaves."""
