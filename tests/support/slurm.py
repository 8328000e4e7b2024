"""A throwaway two-node Slurm with an `npu` resource, on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
_SEARCH_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=20
ReturnToService=2
GresTypes=npu
NodeName={host} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=16 RealMemory=64000 Gres=npu:8
NodeName={host}b NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=16 RealMemory=64000 Gres=npu:8
PartitionName=test Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def why_no_slurm():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=_SEARCH_PATH)]:
        return f"{', '.join(missing)} not installed (on Debian: slurmctld slurmd slurm-client munge)"
    # The daemons bind to the address of the host's name.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        return "the host's name is not a loopback address, so Slurm would listen on the network"
    return None


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return result


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Cluster:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    def ask(self, *command):
        return subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True).stdout.strip()

    def job(self, job_id):
        fields = (word.partition("=") for word in self.ask("scontrol", "show", "job", job_id).split())
        return {key: value for key, _, value in fields}

    def ended(self, job_id):
        wait_until(lambda: self.job(job_id)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"))
        return self.job(job_id)


@contextmanager
def running_cluster():
    with ExitStack() as stack:
        # Not under pytest's folder: munge wants a short path that all can read.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        folder.chmod(0o755)
        host, cluster = socket.gethostname().partition(".")[0], Cluster(folder)
        config = _CONFIG.format(host=host, user=getpass.getuser(), folder=folder, ports=free_ports(3))
        (folder / "slurm.conf").write_text(config)
        (folder / "gres.conf").write_text("Name=npu Count=8 Flags=CountOnly\n")
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        for name in ("state", f"spool-{host}", f"spool-{host}b"):
            (folder / name).mkdir()

        def start(program, *arguments):
            log = stack.enter_context((folder / "daemons.log").open("a"))
            command = [shutil.which(program, path=_SEARCH_PATH), *arguments]
            daemon = subprocess.Popen(command, env=os.environ | cluster.env, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        files = {"socket": "munge.sock", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_until((folder / "munge.sock").exists, 30)
        start("slurmctld", "-D", "-c")
        for node in (host, f"{host}b"):
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: cluster.ask("sinfo", "--noheader", "--format=%D %t") == "2 idle", 60)
        try:
            yield cluster
        finally:
            cluster.ask("scancel", "--partition=test")
            wait_until(lambda: not cluster.ask("squeue", "--noheader"), 90)
