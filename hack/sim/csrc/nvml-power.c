/* The power limit and the locked clock. A card's state has 0 for the default of each. */
#include "handle.h"

enum { CLOCK_GRAPHICS = 0 };

static unsigned milliwatts(const struct call *call, const char *key)
{
	return 1000 * number(call->card.file, key, 0);
}

int nvmlDeviceGetPowerManagementLimitConstraints(nvmlDevice_t device, unsigned *least, unsigned *most)
{
	ENTER(device, WHOLE_GPU);
	*least = milliwatts(&call, "min_watts");
	*most = milliwatts(&call, "max_watts");
	return NVML_SUCCESS;
}

int nvmlDeviceGetPowerManagementDefaultLimit(nvmlDevice_t device, unsigned *limit)
{
	ENTER(device, WHOLE_GPU);
	*limit = milliwatts(&call, "max_watts");
	return NVML_SUCCESS;
}

int nvmlDeviceGetPowerManagementLimit(nvmlDevice_t device, unsigned *limit)
{
	ENTER(device, WHOLE_GPU);
	*limit = call.card.power_limit ? call.card.power_limit : milliwatts(&call, "max_watts");
	return NVML_SUCCESS;
}

int nvmlDeviceSetPowerManagementLimit(nvmlDevice_t device, unsigned limit)
{
	ENTER_TO_CHANGE(device, WHOLE_GPU);
	unsigned most = milliwatts(&call, "max_watts");
	if (limit < milliwatts(&call, "min_watts") || limit > most)
		return NVML_ERROR_INVALID_ARGUMENT;
	int lock = edit_card(device->gpu, &call.card);
	call.card.power_limit = limit == most ? 0 : limit;
	return suffer(&call.later, finish_edit(lock, &call.card, NVML_SUCCESS));
}

int nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, unsigned clock, unsigned *megahertz)
{
	ENTER(device, WHOLE_GPU);
	*megahertz = number(call.card.file, "max_mhz", 0);
	return clock == CLOCK_GRAPHICS ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

int nvmlDeviceGetMinMaxClockOfPState(nvmlDevice_t device, unsigned clock, unsigned state, unsigned *least, unsigned *most)
{
	ENTER(device, WHOLE_GPU);
	*least = number(call.card.file, "min_mhz", 0);
	*most = number(call.card.file, "max_mhz", 0);
	return clock == CLOCK_GRAPHICS && !state ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

static int lock_clock(struct call *call, unsigned megahertz)
{
	int lock = edit_card(call->card.gpu, &call->card);

	call->card.locked_clock = megahertz;
	return suffer(&call->later, finish_edit(lock, &call->card, NVML_SUCCESS));
}

/* The header refuses only a pair that is not valid, so a clock that the card lacks is taken. */
int nvmlDeviceSetGpuLockedClocks(nvmlDevice_t device, unsigned least, unsigned most)
{
	ENTER_TO_CHANGE(device, WHOLE_GPU);
	return least > most ? NVML_ERROR_INVALID_ARGUMENT : lock_clock(&call, most);
}

int nvmlDeviceResetGpuLockedClocks(nvmlDevice_t device)
{
	ENTER_TO_CHANGE(device, WHOLE_GPU);
	return lock_clock(&call, 0);
}
