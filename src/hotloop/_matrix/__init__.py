"""`Matrix`, and what stands between it and the backends' tasks."""
