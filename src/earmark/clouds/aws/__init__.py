"""EKS and EC2, through boto3."""
