/* What the files of libnvidia-ml.so.1 share. */
#ifndef HANDLE_H
#define HANDLE_H

#include "sim.h"

enum kind { WHOLE_GPU = 1, MIG_DEVICE = 2, GPU_INSTANCE = 4, COMPUTE_INSTANCE = 8 };

/* A handle names an instance by its serial. What is said about it comes from nvml-memory.c. */
struct handle {
	enum kind kind;
	int gpu;
	serial_t serial;
	struct handle *next;
	/* A bit for each compute profile that was asked about. The real library creates no other. */
	_Atomic unsigned profiles;
};

/* A call is the card as a function found it, with the instances that its handle leads to. */
struct call {
	struct card card;
	struct gpu_instance *gi;
	struct compute_instance *ci;
	struct fault later;
};

struct handle *handle_of(enum kind kind, int gpu, serial_t serial);
int is_initialized(void);
int is_open_elsewhere(int gpu);
int enter(const char *function, const struct handle *handle, unsigned kinds, struct call *call, int changes);
struct gpu_instance recall_instance(const struct call *call);
void recall_uuid(const struct call *call, char uuid[UUID_SIZE]);
void forget_instance(const struct call *call);
unsigned contexts_of(const struct call *call, struct context contexts[MAX_CONTEXTS]);
int copy_text(const char *value, char *out, unsigned length);
int get_text(const char *file, const char *key, char *out, unsigned length);
int fill_pci(const char *address, unsigned device_id, nvmlPciInfo_t *pci);

/* BRANCH is the first number of the library's version. */
#define BRANCH atoi(SIM_VERSION)

#define ENTER_LIBRARY() TRY(is_initialized() ? fault(__func__, -1, NULL) : NVML_ERROR_UNINITIALIZED)

/* ENTER and ENTER_TO_CHANGE declare call. The second needs a return through suffer(&call.later, ...). */
#define ENTER(handle, kinds)                                                    \
	struct call call;                                                       \
	TRY(enter(__func__, handle, kinds, &call, 0))

#define ENTER_TO_CHANGE(handle, kinds)                                          \
	struct call call;                                                       \
	TRY(enter(__func__, handle, kinds, &call, 1))

/* A value that the state file lacks is one that the model does not support. */
#define RETURN_NUMBER(file, key, out)                                           \
	do {                                                                    \
		long long value = number(file, key, -1);                        \
		if (value < 0)                                                  \
			return NVML_ERROR_NOT_SUPPORTED;                        \
		*(out) = value;                                                 \
		return NVML_SUCCESS;                                            \
	} while (0)

#endif
