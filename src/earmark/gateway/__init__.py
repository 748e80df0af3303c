"""`earmark gateway`: Envoy serves every request, and Python only keeps its configuration current."""
