"""A vLLM worker for machines with fewer cores than ranks."""

from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.worker.cpu_worker import CPUWorker

# vLLM's own shared-memory collectives spin, and then take seconds a token. This makes it use gloo.
CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


class Worker(CPUWorker):
    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        if self.parallel_config.pipeline_parallel_size > 1:  # in eager mode, nothing else makes the stages' buffers
            self.model_runner.profile_run()
