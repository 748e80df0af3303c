"""The parts of Kubernetes' own PersistentVolumeClaim, PersistentVolume and StorageClass that place a pod."""

CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"
"""The older way to name a claim's StorageClass, which wins over the field."""
SELECTED_NODE = "volume.kubernetes.io/selected-node"
"""The scheduler has chosen this Node, and the claim's volume is being made for it."""
CLAIM_ANNOTATIONS = CLASS_ANNOTATION, SELECTED_NODE
DEFAULT_CLASS_ANNOTATIONS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)
