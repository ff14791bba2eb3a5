/* The processes on a device. go-nvml falls back to an older call where a newer one is missing. */
#include "handle.h"

enum { USED_MEMORY = 256 << 20 };

static int list_processes(struct call *call, unsigned *count, nvmlProcessInfo_t *infos)
{
	unsigned room = infos ? *count : 0;

	*count = 0;
	EACH(process, call->card.processes) {
		if (!process->serial || (call->ci && call->ci->serial != process->instance))
			continue;
		struct compute_instance *ci = process->instance ? find_ci(&call->card, process->instance) : NULL;
		if (*count < room)
			infos[*count] = (nvmlProcessInfo_t){process->pid, USED_MEMORY, ci ? ci->gi : NO_INSTANCE, ci ? ci->id : NO_INSTANCE};
		++*count;
	}
	return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos)
{
	ENTER(device, WHOLE_GPU | MIG_DEVICE);
	return list_processes(&call, count, infos);
}

int nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos)
{
	ENTER(device, WHOLE_GPU | MIG_DEVICE);
	return list_processes(&call, count, infos);
}

int nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_v1_t *infos)
{
	nvmlProcessInfo_t all[MAX_PROCESSES];

	ENTER(device, WHOLE_GPU | MIG_DEVICE);
	TRY(list_processes(&call, count, infos ? all : NULL));
	for (unsigned i = 0; i < *count; i++)
		infos[i] = (nvmlProcessInfo_v1_t){all[i].pid, all[i].usedGpuMemory};
	return NVML_SUCCESS;
}
