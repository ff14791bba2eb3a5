/*
 * A simulated libcuda.so.1. It has the calls of the self-test, and sees the GPUs
 * that NVML would. It compiles nothing: every kernel is taken for the self-test's.
 */
#include "imex.h"
#include "mps.h"

#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>

enum {
	CUDA_ERROR_INVALID_VALUE = 1,
	CUDA_ERROR_OUT_OF_MEMORY = 2,
	CUDA_ERROR_NOT_INITIALIZED = 3,
	CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
	CUDA_ERROR_NO_DEVICE = 100,
	CUDA_ERROR_INVALID_DEVICE = 101,
	CUDA_ERROR_INVALID_CONTEXT = 201,
	CUDA_ERROR_JIT_COMPILER_NOT_FOUND = 221,
	CUDA_ERROR_NOT_FOUND = 500,
	CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803,
	CUDA_ERROR_UNKNOWN = 999,
};

struct device {
	int gpu;
	char uuid[UUID_SIZE];
	size_t total, allowed; /* MPS's limit lowers the second. */
	_Atomic size_t used;   /* By this process: the limit is each client's own. */
	int retained, file;
	struct context context;
};

/* An allocation is the node's memory, which costs nothing until it is written. */
struct allocation {
	struct device *device;
	size_t size;
	char memory[];
};

static struct device devices[MAX_GPUS];
static _Atomic unsigned device_count;
static int mps_connection = -1;
static __thread struct device *current;

static int enter(const char *function, const struct device *device)
{
	struct pollfd hangup = {.fd = mps_connection, .events = POLLIN};
	struct card card;

	if (!device_count)
		return CUDA_ERROR_NOT_INITIALIZED;
	TRY(fault(function, device ? device->gpu : -1, NULL));
	/* The daemon sends nothing unasked, so this means that it has gone, whatever has taken its place. */
	if (poll(&hangup, 1, 0) > 0)
		return CUDA_ERROR_MPS_RPC_FAILURE;
	if (!device)
		return 0;
	read_card(device->gpu, &card);
	return card.lost ? CUDA_ERROR_UNKNOWN : 0;
}

#define CUDA_ENTER() TRY(enter(__func__, NULL))
#define ON_DEVICE(n) TRY(device_count && (unsigned)(n) >= device_count ? CUDA_ERROR_INVALID_DEVICE : enter(__func__, &devices[n]))
#define IN_CONTEXT() TRY(current ? enter(__func__, current) : CUDA_ERROR_INVALID_CONTEXT)

int cuGetErrorName(int status, const char **name)
{
	switch (status) {
	case CUDA_ERROR_OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; return 0;
	case CUDA_ERROR_NO_DEVICE: *name = "CUDA_ERROR_NO_DEVICE"; return 0;
	case CUDA_ERROR_JIT_COMPILER_NOT_FOUND: *name = "CUDA_ERROR_JIT_COMPILER_NOT_FOUND"; return 0;
	case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0;
	case CUDA_ERROR_DEVICE_UNAVAILABLE: *name = "CUDA_ERROR_DEVICE_UNAVAILABLE"; return 0;
	case CUDA_ERROR_MPS_CONNECTION_FAILED: *name = "CUDA_ERROR_MPS_CONNECTION_FAILED"; return 0;
	case CUDA_ERROR_MPS_RPC_FAILURE: *name = "CUDA_ERROR_MPS_RPC_FAILURE"; return 0;
	case CUDA_ERROR_MPS_SERVER_NOT_READY: *name = "CUDA_ERROR_MPS_SERVER_NOT_READY"; return 0;
	default: *name = NULL; return CUDA_ERROR_INVALID_VALUE;
	}
}

/* join_mps gives the daemon's reply, and the list of its devices. Its token shows that the two share /dev/shm. */
static int join_mps(char reply[PACKET_SIZE], char served[PACKET_SIZE])
{
	char token[TOKEN_SIZE], path[PATH_MAX];

	if (!ask_daemon(mps_connection, HELLO, reply) || !value_in(reply, "token", token, sizeof token) ||
	    !value_in(reply, "devices", served, PACKET_SIZE))
		return CUDA_ERROR_MPS_CONNECTION_FAILED;
	snprintf(path, sizeof path, TOKEN_FILE, token);
	return access(path, F_OK) ? CUDA_ERROR_MPS_CONNECTION_FAILED : number_in(reply, "status", 0);
}

static void open_device(struct device *device, int gpu, const char *reply)
{
	char key[UUID_SIZE + 8], uuid[UUID_SIZE];
	struct card card;

	read_card(device->gpu = gpu, &card);
	device->total = number(card.file, "memory", 0);
	EACH(ci, card.cis) {
		if (!ci->serial)
			continue;
		partition_uuid(&card, ci, uuid);
		if (!strcmp(uuid, device->uuid))
			device->total = card.gis[ci->gi - 1].profile.info.memorySizeMB << 20, device->context.instance = ci->serial;
	}
	snprintf(key, sizeof key, "limit.%s", device->uuid);
	size_t limit = (size_t)number_in(reply, key, 0) << 20;
	device->allowed = limit && limit < device->total ? limit : device->total;
}

static int open_devices(void)
{
	char reply[PACKET_SIZE] = "", served[PACKET_SIZE];
	/* A process that cannot reach the daemon goes on without MPS, and is not told. */
	int uses_mps = (mps_connection = dial_daemon()) >= 0, cards = number("driver", "gpus", 0);
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");
	unsigned count = 0;

	if (visible && !strchr(visible, '-')) /* Only UUIDs are heeded. */
		visible = NULL;
	if (uses_mps)
		TRY(join_mps(reply, served));
	for (int gpu = 0; gpu < cards && gpu < MAX_GPUS; gpu++)
		if (cuda_uuid(gpu, uses_mps ? served : visible, devices[count].uuid))
			open_device(&devices[count++], gpu, reply);
	if (!count)
		return CUDA_ERROR_NO_DEVICE;
	hold_module();
	device_count = count;
	return 0;
}

/* A library that is newer than the module works: that is forward compatibility. */
int cuInit(unsigned flags)
{
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	char loaded[32];

	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (!text("driver", "version", loaded, sizeof loaded) || (!getenv(STATE_VARIABLE) && access("/dev/nvidia-uvm", F_OK)) || !may_open_control())
		return CUDA_ERROR_NO_DEVICE;
	if (strverscmp(SIM_VERSION, loaded) < 0)
		return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
	pthread_mutex_lock(&mutex);
	int status = device_count ? 0 : open_devices();
	if (status && mps_connection >= 0) {
		close(mps_connection);
		mps_connection = -1;
	}
	pthread_mutex_unlock(&mutex);
	return status ? status : fault(__func__, -1, NULL);
}

/* The library's own CUDA version, whatever module is loaded. */
int cuDriverGetVersion(int *version)
{
	*version = atoi(SIM_VERSION) >= 570 ? 12080 : 12040;
	return 0;
}

int cuDeviceGetCount(int *count)
{
	CUDA_ENTER();
	*count = device_count;
	return 0;
}

int cuDeviceGet(int *device, int ordinal)
{
	CUDA_ENTER();
	*device = ordinal;
	return (unsigned)ordinal < device_count ? 0 : CUDA_ERROR_INVALID_VALUE;
}

int cuDeviceGetUuid_v2(unsigned char uuid[16], int device)
{
	ON_DEVICE(device);
	const char *next = devices[device].uuid + strlen("GPU");
	for (int i = 0; i < 16; i++, next += 2) {
		next += *next == '-';
		sscanf(next, "%2hhx", &uuid[i]);
	}
	return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
	struct card card;

	ON_DEVICE(device);
	read_card(devices[device].gpu, &card);
	if (card.compute_mode == COMPUTE_PROHIBITED ||
	    (card.compute_mode == COMPUTE_EXCLUSIVE_PROCESS && mps_connection < 0 && daemon_serves(devices[device].uuid)))
		return CUDA_ERROR_DEVICE_UNAVAILABLE;
	devices[device].context.mps = mps_connection >= 0;
	if (!devices[device].retained++)
		devices[device].file = open_context(devices[device].gpu, &devices[device].context);
	*context = &devices[device];
	return 0;
}

int cuDevicePrimaryCtxRelease_v2(int device)
{
	ON_DEVICE(device);
	if (devices[device].retained && !--devices[device].retained)
		close_context(devices[device].file, devices[device].gpu, &devices[device].context);
	return 0;
}

int cuCtxSetCurrent(void *context)
{
	CUDA_ENTER();
	current = context;
	return 0;
}

/* Like the real one, it opens its companions by name, and they must be of its own version. */
int cuModuleLoadData(void **module, const void *image)
{
	const char *companions[] = {"libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4", "libnvidia-gpucomp.so." SIM_VERSION};

	IN_CONTEXT();
	for (size_t i = 0; i < sizeof companions / sizeof *companions; i++) {
		void *library = dlopen(companions[i], RTLD_NOW);
		const char *version = library ? dlsym(library, "nvidia_sim_version") : NULL;
		if (!version || strcmp(version, SIM_VERSION))
			return CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
	}
	*module = strdup(image);
	return 0;
}

int cuModuleGetFunction(void **function, void *module, const char *name)
{
	IN_CONTEXT();
	return (*function = strstr(module, name)) ? 0 : CUDA_ERROR_NOT_FOUND;
}

/* publish shows NVML a change of a context. */
static void publish(struct device *device)
{
	device->context.used = device->used;
	(void)!pwrite(device->file, &device->context, sizeof device->context, 0);
}

/* fits counts what other processes have of the device, and of the cgroup's limit. */
static int fits(struct device *device, size_t size)
{
	struct context others[MAX_CONTEXTS];
	long long limit = nearest_limit(device->gpu, &device->context.cgroup);
	size_t on_device = device->used, in_cgroup = device->used;

	for (unsigned i = read_contexts(device->gpu, device->context.serial, others); i--;) {
		on_device += others[i].instance == device->context.instance ? others[i].used : 0;
		in_cgroup += others[i].cgroup == device->context.cgroup ? others[i].used : 0;
	}
	return size <= device->allowed - device->used && on_device + size <= device->total && (limit < 0 || in_cgroup + size <= (size_t)limit);
}

int cuMemAlloc_v2(unsigned long long *memory, size_t size)
{
	IN_CONTEXT();
	if (!size)
		return CUDA_ERROR_INVALID_VALUE;
	if (!fits(current, size))
		return CUDA_ERROR_OUT_OF_MEMORY;
	struct allocation *made = mmap(NULL, sizeof *made + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (made == MAP_FAILED)
		return CUDA_ERROR_OUT_OF_MEMORY;
	*made = (struct allocation){current, size};
	current->used += size;
	publish(current);
	*memory = (unsigned long long)made->memory;
	return 0;
}

int cuMemFree_v2(unsigned long long memory)
{
	IN_CONTEXT();
	struct allocation *made = (struct allocation *)memory - 1;
	made->device->used -= made->size;
	publish(made->device);
	return munmap(made, sizeof *made + made->size) ? CUDA_ERROR_INVALID_VALUE : 0;
}

/* MPS's limit shows in what is free, and not in the total. */
int cuMemGetInfo_v2(size_t *free, size_t *total)
{
	IN_CONTEXT();
	*free = current->allowed - current->used;
	*total = current->total;
	return 0;
}

/* The fault "corrupt" makes the kernel compute nothing, and report success. */
int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
		   unsigned shared, void *stream, void **arguments, void **extra)
{
	IN_CONTEXT();
	if (!function || gx * gy * gz * by * bz != 1 || shared || stream || extra)
		return CUDA_ERROR_INVALID_VALUE;
	current->context.launched = now();
	publish(current);
	for (unsigned i = 0; i < bx && !number("faults/cuLaunchKernel", "corrupt", 0); i++)
		(*(unsigned **)arguments[0])[i] = 3 * i + 1;
	return 0;
}

int cuCtxSynchronize(void)
{
	IN_CONTEXT();
	return check_imports();
}

int cuMemcpyDtoH_v2(void *host, unsigned long long memory, size_t size)
{
	IN_CONTEXT();
	memcpy(host, (void *)memory, size);
	return 0;
}
