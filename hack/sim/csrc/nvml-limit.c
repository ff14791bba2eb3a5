/* The limits of cgroups, which the library has from branch 615. */
#include "handle.h"

struct limits {
	const char *cgroup;
	unsigned long long soft, hard, used; /* The setter's struct ends before used. */
};

/* usage_of adds up what was allocated under the cgroup's limit. As with the misc controller, earlier allocations never count. */
static int usage_of(const struct call *call, const char *cgroup, char file[64], unsigned long long *used)
{
	struct context contexts[MAX_CONTEXTS];
	struct stat st;

	if (stat(cgroup, &st) || !S_ISDIR(st.st_mode))
		return NVML_ERROR_OPERATING_SYSTEM;
	limit_file(call->card.gpu, st.st_ino, file);
	*used = 0;
	for (unsigned i = contexts_of(call, contexts); i--;)
		*used += contexts[i].cgroup == st.st_ino ? contexts[i].used : 0;
	return call->card.mig == 1 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

int nvmlDeviceGetMemoryLimits_v1(nvmlDevice_t device, struct limits *limits)
{
	char file[64];

	ENTER(device, WHOLE_GPU);
	TRY(usage_of(&call, limits->cgroup, file, &limits->used));
	limits->soft = number(file, "soft", 0);
	return (long long)(limits->hard = number(file, "hard", -1)) < 0 ? NVML_ERROR_NOT_FOUND : NVML_SUCCESS;
}

int nvmlDeviceSetMemoryLimits_v1(nvmlDevice_t device, struct limits *limits)
{
	char file[64], lines[64];
	unsigned long long used;

	ENTER_TO_CHANGE(device, WHOLE_GPU);
	TRY(usage_of(&call, limits->cgroup, file, &used));
	if (limits->soft > limits->hard || limits->hard < used || (long long)limits->hard > number(call.card.file, "memory", 0))
		return NVML_ERROR_INVALID_ARGUMENT;
	int lock = lock_state();
	int status = write_file(file, lines, snprintf(lines, sizeof lines, "soft=%llu\nhard=%lld\n", limits->soft, (long long)limits->hard));
	unlock_state(lock);
	return suffer(&call.later, status);
}
