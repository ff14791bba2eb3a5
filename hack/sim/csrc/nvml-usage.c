/* What a card's sensors and counters show. A context is busy for a second after each kernel, and busy ones take equal turns. */
#include "handle.h"

enum { IDLE_WATTS = 70, BUSY_WATTS = 400, HOPPER = 9, CLOCK_MEMORY = 2, GRAPHICS_UTIL = 1 };

static int is_busy(const struct context *context)
{
	return context->launched && now() - context->launched < 1000000000;
}

/* count_busy counts those of a GPU instance, or with NO_INSTANCE of the card. */
static unsigned count_busy(struct call *call, unsigned gi)
{
	struct context contexts[MAX_CONTEXTS];
	unsigned busy = 0;

	for (unsigned i = contexts_of(call, contexts); i--;) {
		struct compute_instance *ci = contexts[i].instance ? find_ci(&call->card, contexts[i].instance) : NULL;
		busy += is_busy(&contexts[i]) && (gi == NO_INSTANCE || (ci && ci->gi == gi));
	}
	return busy;
}

int nvmlDeviceGetUtilizationRates(nvmlDevice_t device, unsigned rates[2])
{
	ENTER(device, WHOLE_GPU);
	rates[0] = count_busy(&call, NO_INSTANCE) ? 100 : 0;
	rates[1] = rates[0] / 4;
	return call.card.mig == 1 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

struct process_sample {
	unsigned pid;
	unsigned long long timestamp;
	unsigned sm, memory, encoder, decoder;
};

/* It answers INSUFFICIENT_SIZE to a caller with no buffer, whether or not there are samples. */
int nvmlDeviceGetProcessUtilization(nvmlDevice_t device, struct process_sample *samples, unsigned *count, unsigned long long since)
{
	struct context contexts[MAX_CONTEXTS];
	unsigned room = *count, busy = 0;

	ENTER(device, WHOLE_GPU);
	if (call.card.mig == 1)
		return NVML_ERROR_NOT_SUPPORTED;
	if (!samples) {
		*count = MAX_CONTEXTS;
		return NVML_ERROR_INSUFFICIENT_SIZE;
	}
	for (unsigned i = contexts_of(&call, contexts); i-- && busy < room;)
		if (is_busy(&contexts[i]))
			samples[busy++] = (struct process_sample){.pid = contexts[i].pid, .timestamp = since + 1};
	for (unsigned i = 0; i < busy; i++)
		samples[i].sm = 100 / busy;
	return (*count = busy) ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

struct memory_v2 {
	unsigned version;
	unsigned long long total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, struct memory_v2 *memory)
{
	struct context contexts[MAX_CONTEXTS];

	ENTER(device, WHOLE_GPU);
	long long total = number(call.card.file, "memory", -1);
	*memory = (struct memory_v2){.version = memory->version, .total = total};
	for (unsigned i = contexts_of(&call, contexts); i--;)
		memory->used += contexts[i].used;
	memory->free = memory->total - memory->used;
	return total < 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

int nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *milliwatts)
{
	ENTER(device, WHOLE_GPU);
	*milliwatts = 1000 * (count_busy(&call, NO_INSTANCE) ? BUSY_WATTS : IDLE_WATTS);
	return NVML_SUCCESS;
}

/* The counter runs as if the card had been idle since the machine's start. */
int nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, unsigned long long *millijoules)
{
	ENTER(device, WHOLE_GPU);
	*millijoules = now() / 1000000 * IDLE_WATTS;
	return NVML_SUCCESS;
}

int nvmlDeviceGetTemperature(nvmlDevice_t device, unsigned sensor, unsigned *degrees)
{
	ENTER(device, WHOLE_GPU);
	*degrees = 30 + call.card.gpu;
	return sensor ? NVML_ERROR_INVALID_ARGUMENT : NVML_SUCCESS;
}

int nvmlDeviceGetClockInfo(nvmlDevice_t device, unsigned clock, unsigned *megahertz)
{
	ENTER(device, WHOLE_GPU);
	*megahertz = clock == CLOCK_MEMORY ? 2619 : call.card.locked_clock ? call.card.locked_clock : 1980;
	return NVML_SUCCESS;
}

struct gpm_sample {
	serial_t at;
	int busy;
};

struct gpm_metrics {
	unsigned version, count;
	struct gpm_sample *first, *second;
	struct {
		unsigned id;
		int status;
		double value;
		char *names[3];
	} metrics[];
};

int nvmlGpmQueryDeviceSupport(nvmlDevice_t device, unsigned support[2])
{
	ENTER(device, WHOLE_GPU);
	support[1] = number(call.card.file, "architecture", 0) >= HOPPER;
	return NVML_SUCCESS;
}

int nvmlGpmSampleAlloc(struct gpm_sample **sample)
{
	*sample = calloc(1, sizeof **sample);
	return NVML_SUCCESS;
}

int nvmlGpmSampleFree(struct gpm_sample *sample)
{
	free(sample);
	return NVML_SUCCESS;
}

int nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned gi, struct gpm_sample *sample)
{
	ENTER(device, WHOLE_GPU);
	*sample = (struct gpm_sample){now(), count_busy(&call, gi)};
	return gi == NO_INSTANCE || (gi - 1 < MAX_INSTANCES && call.card.gis[gi - 1].serial) ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

int nvmlGpmSampleGet(nvmlDevice_t device, struct gpm_sample *sample)
{
	return nvmlGpmMigSampleGet(device, NO_INSTANCE, sample);
}

/* The second sample speaks for all the time between the two. */
int nvmlGpmMetricsGet(struct gpm_metrics *get)
{
	ENTER_LIBRARY();
	if (get->second->at - get->first->at < 100000000)
		return NVML_ERROR_INVALID_ARGUMENT;
	for (unsigned i = 0; i < get->count; i++)
		get->metrics[i].value = !get->second->busy ? 0 : get->metrics[i].id == GRAPHICS_UTIL ? 100 : 25;
	return NVML_SUCCESS;
}
