"""The local fleet: real Kubernetes, Envoy and llama.cpp as child processes, on a simulated cloud."""
