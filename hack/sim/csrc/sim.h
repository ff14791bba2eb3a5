/* What stands for the kernel, shared by the libraries and programs. hack/sim/doc.go describes its files. */
#ifndef SIM_H
#define SIM_H

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "nvml.h"

enum { MAX_GPUS = 256, MAX_INSTANCES = 7, MAX_PROCESSES = 64, MAX_EVENTS = 64, UUID_SIZE = 96, MONITOR_MINOR = 2 };

#define STATE_VARIABLE "NVIDIA_SIM_STATE"
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define EACH(item, array) for (__typeof__(&(array)[0]) item = (array); item < (array) + LENGTH(array); item++)
#define TRY(call)                                                               \
	do {                                                                    \
		int failure = (call);                                           \
		if (failure)                                                    \
			return failure;                                         \
	} while (0)

/* A serial is the time at which something was made, so none is used twice. 0 marks a free slot. */
typedef unsigned long long serial_t;

/* state.c */
void state_path(const char *file, char path[PATH_MAX]);
size_t read_file(const char *file, void *data, size_t size);
int write_file(const char *file, const void *data, size_t size);
int value_in(const char *lines, const char *key, char *out, size_t size);
long long number_in(const char *lines, const char *key, long long otherwise);
int text(const char *file, const char *key, char *out, size_t size);
long long number(const char *file, const char *key, long long otherwise);
int lock_state(void);
void unlock_state(int lock);
void sleep_ms(long long ms);
serial_t now(void);

/* fault.c */
struct fault {
	long long delay_ms;
	int crash, error;
};

int fault(const char *function, int gpu, struct fault *later);
int suffer(const struct fault *fault, int status);

/* card.c */
struct profile {
	nvmlGpuInstanceProfileInfo_t info;
	unsigned size, starts; /* In memory slices; starts has a bit for each. */
	char name[24];
};

struct gpu_instance {
	serial_t serial;
	unsigned id, start;
	struct profile profile;
};

struct compute_instance {
	serial_t serial;
	unsigned gi, id, profile, start, slices;
};

struct process {
	serial_t serial, instance;
	unsigned pid;
};

struct event {
	serial_t serial;
	unsigned type, data;
};

/* A card is what changes about a GPU while the module is loaded. */
struct card {
	int gpu;
	char file[16]; /* The description that does not change. */
	int switched, requested; /* Whether mig and minor, and pending, override the description. */
	int mig, pending;        /* Negative on a model without MIG. */
	unsigned minor, compute_mode, time_slice, power_limit, locked_clock;
	unsigned persistent, detached, lost, recovery_action, ecc_errors;
	struct gpu_instance gis[MAX_INSTANCES]; /* By ID, from 1. */
	struct compute_instance cis[MAX_INSTANCES];
	struct process processes[MAX_PROCESSES];
	struct event events[MAX_EVENTS]; /* The newest is last. */
};

void read_card(int gpu, struct card *card);
int edit_card(int gpu, struct card *card);
int finish_edit(int lock, const struct card *card, int status);
int open_cards(void);
void hold_card(int cards, int gpu);
int held_by_others(int cards, int gpu);
void reset_card(struct card *card);
void occupy_module(long long ms);
void await_module(void);

/* context.c */
struct context {
	serial_t serial, instance;
	serial_t launched;               /* When its last kernel was. */
	unsigned long long used, cgroup; /* The second is the inode of the cgroup whose limit it is under, or 0. */
	int mps;
	unsigned pid; /* Only read_contexts sets it. */
};

enum { MAX_CONTEXTS = 256 };

int open_context(int gpu, struct context *context);
void close_context(int fd, int gpu, const struct context *context);
unsigned read_contexts(int gpu, serial_t except, struct context contexts[MAX_CONTEXTS]);
void limit_file(int gpu, unsigned long long cgroup, char file[64]);
long long nearest_limit(int gpu, unsigned long long *cgroup);

/* procfs.c */
unsigned gi_minor(const struct card *card, unsigned gi);
unsigned ci_minor(const struct card *card, const struct compute_instance *ci);
int add_to_proc(const struct card *was, const struct card *card);
void remove_from_proc(const struct card *was, const struct card *card);

/* partition.c */
int read_profile(const struct card *card, unsigned index, struct profile *profile);
int compute_profile(const struct card *card, const struct gpu_instance *gi, unsigned index, nvmlComputeInstanceProfileInfo_t *info);
struct gpu_instance *find_gi(struct card *card, serial_t serial);
struct compute_instance *find_ci(struct card *card, serial_t serial);
int create_gi(struct card *card, const struct profile *profile, nvmlPlacement_t placement, struct gpu_instance **made);
int create_ci(struct card *card, const struct gpu_instance *gi, unsigned profile, struct compute_instance **made);
int destroy_gi(struct card *card, serial_t serial);
int destroy_ci(struct card *card, serial_t serial);
void partition_uuid(const struct card *card, const struct compute_instance *ci, char uuid[UUID_SIZE]);

/* access.c */
int has_capability(unsigned minor);
int lowest_channel(void);
int is_privileged(void);
int is_confined(void);
int may_open_control(void);
int may_monitor(void);
int sees_gpu(const struct card *card);
int sees_partition(const struct card *card, const struct compute_instance *ci);
int hold_module(void);
int cuda_uuid(int gpu, const char *among, char uuid[UUID_SIZE]);

#endif
