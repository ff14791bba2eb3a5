/* Injected faults. */
#include "sim.h"

#include <signal.h>

enum { FAULT_SIZE = 256 };

static void read_fault(const char *file, char lines[FAULT_SIZE])
{
	lines[read_file(file, lines, FAULT_SIZE - 1)] = 0;
}

/* take reads a fault, and uses up one of its times if it has a limit. */
static void take(const char *file, char lines[FAULT_SIZE])
{
	char rest[FAULT_SIZE + 32], path[PATH_MAX];

	read_fault(file, lines);
	if (!number_in(lines, "times", 0))
		return;
	int lock = lock_state();
	read_fault(file, lines);
	long long times = number_in(lines, "times", 0);
	if (times == 1) {
		state_path(file, path);
		unlink(path);
	} else if (times > 1) {
		const char *line = strstr(lines, "times=");
		write_file(file, rest, snprintf(rest, sizeof rest, "%.*stimes=%lld%s", (int)(line - lines), lines, times - 1, strchrnul(line, '\n')));
	}
	unlock_state(lock);
}

/* suffer returns the fault's error, or else status. The caller must hold no lock. */
int suffer(const struct fault *fault, int status)
{
	sleep_ms(fault->delay_ms);
	if (fault->crash) {
		raise(SIGKILL);
		_exit(128 + SIGKILL); /* A container's first process survives its own signal. */
	}
	return fault->error ? fault->error : status;
}

static int apply(const char *file, struct fault *later)
{
	char lines[FAULT_SIZE];

	take(file, lines);
	struct fault fault = {number_in(lines, "delay_ms", 0), number_in(lines, "crash", 0), number_in(lines, "error", 0)};
	if (!later || !number_in(lines, "after", 0))
		return suffer(&fault, NVML_SUCCESS);
	*later = fault;
	return NVML_SUCCESS;
}

static int apply_target(const char *target, int gpu, struct fault *later)
{
	char file[128];

	if (gpu >= 0) {
		snprintf(file, sizeof file, "faults/%s.gpu%d", target, gpu);
		TRY(apply(file, later));
	}
	snprintf(file, sizeof file, "faults/%s", target);
	return apply(file, later);
}

/*
 * fault applies what is injected into a function, for a GPU unless that is negative.
 * A function that changes something passes later, and suffers it when its work is done.
 */
int fault(const char *function, int gpu, struct fault *later)
{
	TRY(apply_target(function, gpu, later));
	return !strncmp(function, "nvml", 4) && strcmp(function, "nvmlEventSetWait_v2") ? apply_target("*", gpu, later) : NVML_SUCCESS;
}
