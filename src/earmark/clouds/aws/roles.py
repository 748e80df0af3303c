"""The IAM roles of a cluster, its nodes and its storage driver."""

import json
from typing import Literal

from earmark.api.inference_cluster import InferenceCluster
from earmark.clouds.aws.session import Region, tag_list, tags_on
from earmark.clouds.ownership import is_ours, owned_name, require_ours, tags_of

Holder = Literal["cluster", "node", "storage"]

_SERVICES = {"cluster": "eks.amazonaws.com", "node": "ec2.amazonaws.com", "storage": "pods.eks.amazonaws.com"}
_POLICIES = {
    "cluster": ["AmazonEKSClusterPolicy"],
    "node": ["AmazonEKSWorkerNodePolicy", "AmazonEKS_CNI_Policy", "AmazonEC2ContainerRegistryPullOnly"],
    "storage": ["service-role/AmazonEFSCSIDriverPolicy"],
}


def _name(cluster: InferenceCluster, holder: Holder) -> str:
    return owned_name(cluster, f"{holder}-{cluster.name}")


async def _attached_policies(aws: Region, name: str) -> set[str]:
    policies = await aws.every("iam:ListAttachedRolePolicies", "AttachedPolicies", RoleName=name)
    return {policy["PolicyArn"] for policy in policies}


async def ensure_role(aws: Region, cluster: InferenceCluster, holder: Holder) -> str:
    """Make the role and attach its policies where they are missing, and return its ARN."""
    name = _name(cluster, holder)
    if found := await aws.find("iam:GetRole", RoleName=name):
        require_ours(cluster, f"role {name}", tags_on(found["Role"]))
    else:
        actions = ["sts:AssumeRole", "sts:TagSession"] if holder == "storage" else ["sts:AssumeRole"]
        statement = {"Effect": "Allow", "Principal": {"Service": _SERVICES[holder]}, "Action": actions}
        trust = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        tags = tag_list(tags_of(cluster))
        found = await aws.call("iam:CreateRole", RoleName=name, AssumeRolePolicyDocument=trust, Tags=tags)
    arn: str = found["Role"]["Arn"]
    partition = arn.split(":")[1]
    wanted = {f"arn:{partition}:iam::aws:policy/{policy}" for policy in _POLICIES[holder]}
    for policy in sorted(wanted - await _attached_policies(aws, name)):
        await aws.call("iam:AttachRolePolicy", RoleName=name, PolicyArn=policy)
    return arn


async def delete_role(aws: Region, cluster: InferenceCluster, holder: Holder) -> None:
    """Delete the role, if it exists and is ours."""
    name = _name(cluster, holder)
    if (found := await aws.find("iam:GetRole", RoleName=name)) and is_ours(cluster, tags_on(found["Role"])):
        for policy in sorted(await _attached_policies(aws, name)):
            await aws.find("iam:DetachRolePolicy", RoleName=name, PolicyArn=policy)
        await aws.find("iam:DeleteRole", RoleName=name)
