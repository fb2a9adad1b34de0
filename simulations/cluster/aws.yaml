# pip install '.[aws]' && ray up simulations/cluster/aws.yaml
#
# Before that, replace the four values in capitals. The security group must allow SSH from your
# address, all traffic among its own members, and nothing else: one that Ray creates would allow
# SSH from anywhere. The dashboard, which accepts jobs, listens on the head's loopback only.
# The head's instance profile needs ec2:Describe*, RunInstances, CreateTags and
# TerminateInstances, to manage the workers. Without one, Ray would grant all of EC2 and S3.
cluster_name: fedrobust
max_workers: 2

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      <<: &node
        InstanceType: c7a.4xlarge
        ImageId: YOUR_UBUNTU_24_04_AMI
        SecurityGroupIds: [YOUR_SECURITY_GROUP]
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 60, Encrypted: true}
      IamInstanceProfile: {Name: YOUR_INSTANCE_PROFILE}
  worker:
    # Workers are sized from the nodes that are up, so the cluster does not scale on demand.
    min_workers: 2
    max_workers: 2
    resources: {}
    node_config: *node

# Only the dependencies are installed: the code and the data arrive through Ray.
file_mounts:
  ~/fedrobust/pyproject.toml: pyproject.toml
setup_commands:
  - sudo apt-get update && sudo apt-get install -y python3-venv nfs-common
  - python3 -m venv ~/venv
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
  - >-
    python3 -c "import tomllib; file = open('fedrobust/pyproject.toml', 'rb');
    print(*tomllib.load(file)['project']['dependencies'], sep='\n')" > requirements.txt
  - ~/venv/bin/pip install -r requirements.txt 'ray[default]==2.55.1' boto3

# Results go to an EFS file system, which outlives the cluster.
head_setup_commands:
  - sudo mkdir -p /results
  - mountpoint -q /results || sudo mount -t nfs4 YOUR_EFS_HOST_NAME:/ /results
  - sudo chown ubuntu /results

head_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    RAY_USAGE_STATS_REPORT_URL=disabled: ~/venv/bin/ray start --head --port=6379
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ~/venv/bin/ray stop
  - ~/venv/bin/ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
