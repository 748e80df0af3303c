"""Makes or finds each workload cluster, and installs what Earmark needs there."""
