"""A stand-in for `ssh HOST COMMAND...`, which adds a Ray node on this machine until its standard input closes.

The tests keep Ray on loopback with RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, under which `ray start` joins no cluster. So
this reads the variables and the address from the command, and adds the node as Ray's own `cluster_utils` does.
"""

import os
import shlex
import sys

words = shlex.split(" ".join(sys.argv[2:]))
os.environ.update(word.split("=", 1) for word in words[1 : words.index(sys.executable)])
address = next(word.removeprefix("--address=") for word in words if word.startswith("--address="))

from ray._private.node import Node  # noqa: E402
from ray._private.parameter import RayParams  # noqa: E402

ports = {"node_manager_port": 0, "dashboard_agent_listen_port": 0}
node = Node(RayParams(gcs_address=address, object_store_memory=2**27, **ports), head=False)
sys.stdin.read()
node.kill_all_processes(check_alive=False)
