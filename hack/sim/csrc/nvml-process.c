/* The processes on a device. go-nvml falls back to an older call where a newer one is missing. */
#include "handle.h"

enum { USED_MEMORY = 256 << 20 };

unsigned contexts_of(const struct call *call, struct context contexts[MAX_CONTEXTS])
{
	unsigned count = read_contexts(call->card.gpu, 0, contexts), kept = 0;

	EACH(process, call->card.processes)
		if (process->serial && count < MAX_CONTEXTS)
			contexts[count++] = (struct context){.instance = process->instance, .used = USED_MEMORY, .pid = process->pid};
	for (unsigned i = 0; i < count; i++)
		if (!call->ci || call->ci->serial == contexts[i].instance)
			contexts[kept++] = contexts[i];
	return kept;
}

/* MPS's clients have a list of their own. A process that the caller's PID namespace lacks is left out. */
static int list_processes(struct call *call, int mps, unsigned *count, nvmlProcessInfo_t *infos)
{
	struct context contexts[MAX_CONTEXTS];
	unsigned room = infos ? *count : 0, found = contexts_of(call, contexts);

	*count = 0;
	for (struct context *c = contexts; c < contexts + found; c++) {
		if (c->mps != mps || !c->pid)
			continue;
		struct compute_instance *ci = c->instance ? find_ci(&call->card, c->instance) : NULL;
		if (*count < room)
			infos[*count] = (nvmlProcessInfo_t){c->pid, c->used, ci ? ci->gi : NO_INSTANCE, ci ? ci->id : NO_INSTANCE};
		++*count;
	}
	return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

/* No context is of the kind that the list of graphics processes has. */
enum { COMPUTE, MPS, GRAPHICS };

#define LIST(name, kind)                                                        \
	int name(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) \
	{                                                                       \
		ENTER(device, WHOLE_GPU | MIG_DEVICE);                          \
		return list_processes(&call, kind, count, infos);               \
	}

LIST(nvmlDeviceGetComputeRunningProcesses_v2, COMPUTE)
LIST(nvmlDeviceGetComputeRunningProcesses_v3, COMPUTE)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, MPS)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, MPS)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, GRAPHICS)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, GRAPHICS)

int nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_v1_t *infos)
{
	nvmlProcessInfo_t all[MAX_CONTEXTS];

	ENTER(device, WHOLE_GPU | MIG_DEVICE);
	TRY(list_processes(&call, COMPUTE, count, infos ? all : NULL));
	for (unsigned i = 0; i < *count; i++)
		infos[i] = (nvmlProcessInfo_v1_t){all[i].pid, all[i].usedGpuMemory};
	return NVML_SUCCESS;
}
