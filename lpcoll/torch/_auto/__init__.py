"""LPCOLL_COMPRESS: compresses the models of a script that knows nothing of lpcoll."""
