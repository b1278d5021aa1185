"""The backend in a directory: LMDB behind a write-ahead log. Start reading at `backend.py`."""
