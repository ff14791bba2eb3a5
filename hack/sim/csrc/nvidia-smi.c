/* A simulated nvidia-smi. It lists the devices whose nodes the caller may open, and has the time slice, the persistence mode and the reset. */
#include "handle.h"

#include <getopt.h>

/* The real program's exit statuses. A failed change has NVML's code. */
enum { BAD_ARGUMENT = 2, NO_DEVICES = 6, NO_DRIVER = 9, OTHER_ERROR = 255 };

static const char *const time_slices[] = {"Default", "Short", "Medium", "Long"};

struct request {
	enum { TABLE, LIST, LIST_POLICIES, SET_TIME_SLICE, RESET, PERSISTENCE } action;
	const char *ids;
	unsigned time_slice, persistent;
};

static void print_header(void)
{
	char driver[80] = "";
	int cuda = 0;

	nvmlSystemGetDriverVersion(driver, sizeof driver);
	nvmlSystemGetCudaDriverVersion(&cuda);
	printf("NVIDIA-SMI (simulated)   Driver Version: %s   CUDA Version: %d.%d\n", driver, cuda / 1000, cuda % 1000 / 10);
	printf("%-4s %-22s %-17s %9s  %s\n", "GPU", "Name", "Bus-Id", "Memory", "UUID");
}

static int open_gpu(unsigned index, nvmlDevice_t *gpu)
{
	int status = nvmlDeviceGetHandleByIndex_v2(index, gpu);

	if (status)
		printf("Unable to determine the device handle for GPU%u: %s\n", index, nvmlErrorString(status));
	return status ? OTHER_ERROR : 0;
}

static void print_partitions(nvmlDevice_t gpu)
{
	char name[160], uuid[UUID_SIZE];
	nvmlDevice_t partition;

	for (unsigned i = 0, shown = 0; i < MAX_INSTANCES; i++)
		if (!nvmlDeviceGetMigDeviceHandleByIndex(gpu, i, &partition) && !nvmlDeviceGetName(partition, name, sizeof name) &&
		    !nvmlDeviceGetUUID(partition, uuid, sizeof uuid))
			printf("  %-15s Device %2u: (UUID: %s)\n", strstr(name, "MIG "), shown++, uuid);
}

static int print_gpu(unsigned index, int list)
{
	char name[96] = "", uuid[96] = "";
	nvmlDevice_t gpu;
	nvmlPciInfo_t pci = {0};
	nvmlMemory_t memory = {0};

	TRY(open_gpu(index, &gpu));
	nvmlDeviceGetName(gpu, name, sizeof name);
	nvmlDeviceGetUUID(gpu, uuid, sizeof uuid);
	if (list) {
		printf("GPU %u: %s (UUID: %s)\n", index, name, uuid);
		print_partitions(gpu);
		return 0;
	}
	nvmlDeviceGetPciInfo_v3(gpu, &pci);
	nvmlDeviceGetMemoryInfo(gpu, &memory);
	printf("%-4u %-22s %-17s %6lluMiB  %s\n", index, name, pci.busId, memory.total >> 20, uuid);
	return 0;
}

static int set_time_slice(int gpu, unsigned time_slice)
{
	struct card card;
	struct fault later = {0};
	int status = is_confined() ? NVML_ERROR_NO_PERMISSION : fault("set-timeslice", gpu, &later);

	if (!status) {
		int lock = edit_card(gpu, &card);
		card.time_slice = time_slice;
		status = suffer(&later, finish_edit(lock, &card, NVML_SUCCESS));
	}
	if (status) {
		printf("Failed to set timeslice policy with value %s for GPU %d : %s\n", time_slices[time_slice], gpu, nvmlErrorString(status));
		return status == NVML_ERROR_UNKNOWN ? OTHER_ERROR : status;
	}
	printf("Successfully set timeslice policy with value %s for GPU %d\n", time_slices[time_slice], gpu);
	return 0;
}

/* find_gpu takes an index or a UUID, and returns the index, or count if there is no such GPU. */
static unsigned find_gpu(const char *id, unsigned count)
{
	char uuid[UUID_SIZE], digits[16];
	nvmlDevice_t gpu;

	for (unsigned i = 0; i < count; i++) {
		snprintf(digits, sizeof digits, "%u", i);
		if (!strcmp(id, digits) || (!nvmlDeviceGetHandleByIndex_v2(i, &gpu) && !nvmlDeviceGetUUID(gpu, uuid, sizeof uuid) && !strcmp(id, uuid)))
			return i;
	}
	return count;
}

static int compute_policy(const struct request *request, unsigned count)
{
	const char *rule = "+-------------------------------------+";
	char chosen[MAX_GPUS], *ids = strdupa(request->ids ? request->ids : "");
	struct card card;
	nvmlDevice_t gpu;

	memset(chosen, !request->ids, sizeof chosen);
	for (char *id = strtok(ids, ","); id; id = strtok(NULL, ",")) {
		unsigned index = find_gpu(id, count);
		if (index == count) {
			puts("No devices were found");
			return NO_DEVICES;
		}
		chosen[index] = 1;
	}
	if (request->action == LIST_POLICIES)
		printf("%s\n| GPU compute policies:               |\n| GPU     Name           Value        |\n|=====================================|\n", rule);
	for (unsigned i = 0; i < count; i++) {
		if (!chosen[i])
			continue;
		TRY(open_gpu(i, &gpu));
		if (request->action == SET_TIME_SLICE) {
			TRY(set_time_slice(gpu->gpu, request->time_slice));
			continue;
		}
		read_card(gpu->gpu, &card);
		printf("| %3u   Timeslice       %-13s |\n%s\n", i, time_slices[card.time_slice], rule);
	}
	return 0;
}

/* The words are those of the real program. */
static int reset(const char *id, unsigned count)
{
	struct context contexts[MAX_CONTEXTS];
	struct fault later = {0};
	struct card was;
	nvmlDevice_t gpu;
	nvmlPciInfo_t pci = {0};
	unsigned index = find_gpu(id, count), busy;

	if (index == count) {
		puts("No devices were found");
		return NO_DEVICES;
	}
	TRY(open_gpu(index, &gpu));
	nvmlDeviceGetPciInfo_v3(gpu, &pci);
	read_card(gpu->gpu, &was);
	nvmlShutdown();
	busy = held_by_others(open_cards(), was.gpu) || read_contexts(was.gpu, 0, contexts);
	EACH(process, was.processes)
		busy |= process->serial != 0;
	if (busy) {
		printf("GPU %s is currently in use by another process.\n", pci.busId);
		return OTHER_ERROR;
	}
	int status = is_confined() ? NVML_ERROR_NO_PERMISSION : fault("gpu-reset", was.gpu, &later);
	if (!status) {
		int lock = edit_card(was.gpu, &was);
		reset_card(&was);
		status = suffer(&later, finish_edit(lock, &was, NVML_SUCCESS));
	}
	if (status == NVML_ERROR_NOT_SUPPORTED) {
		printf("Resetting GPU %s is not supported.\n", pci.busId);
		return status;
	}
	if (status)
		printf("Error encountered during reset of GPU %s: %s\n", pci.busId, nvmlErrorString(status));
	else
		printf("GPU %s was successfully reset.\nAll done.\n", pci.busId);
	return status ? OTHER_ERROR : 0;
}

static int set_persistence(const struct request *request, unsigned count)
{
	struct card card;
	nvmlDevice_t gpu;

	TRY(open_gpu(find_gpu(request->ids, count), &gpu));
	int lock = edit_card(gpu->gpu, &card);
	card.persistent = request->persistent;
	return finish_edit(lock, &card, NVML_SUCCESS);
}

/* parse returns 0 for arguments that the simulation does not have. */
static int parse(int argc, char **argv, struct request *request)
{
	static const struct option options[] = {{"id", required_argument, NULL, 'i'}, {"list", no_argument, NULL, 'l'}, {"set-timeslice", required_argument, NULL, 's'}, {0}};

	if (argc == 1)
		return 1;
	if (argc == 4 && !strcmp(argv[1], "--gpu-reset") && !strcmp(argv[2], "-i")) {
		*request = (struct request){.action = RESET, .ids = argv[3]};
		return 1;
	}
	if (argc == 5 && !strcmp(argv[1], "-pm") && !strcmp(argv[3], "-i")) {
		*request = (struct request){.action = PERSISTENCE, .ids = argv[4], .persistent = atoi(argv[2])};
		return 1;
	}
	if (strcmp(argv[1], "compute-policy")) {
		request->action = LIST;
		return argc == 2 && (!strcmp(argv[1], "-L") || !strcmp(argv[1], "--list-gpus"));
	}
	for (int option; (option = getopt_long(argc - 1, argv + 1, "i:l", options, NULL)) != -1;) {
		if (option == 'i')
			request->ids = optarg;
		else if (option == 'l')
			request->action = LIST_POLICIES;
		else if (option == 's' && strlen(optarg) == 1 && (request->time_slice = *optarg - '0') < LENGTH(time_slices))
			request->action = SET_TIME_SLICE;
		else
			return 0;
	}
	return request->action != TABLE && optind == argc - 1;
}

int main(int argc, char **argv)
{
	struct request request = {.action = TABLE};
	unsigned count = 0;

	if (!parse(argc, argv, &request)) {
		fputs("The simulated nvidia-smi takes -L, --gpu-reset -i GPU, -pm 0|1 -i GPU, or compute-policy [-i GPUS] with -l or --set-timeslice 0 to 3.\n", stderr);
		return BAD_ARGUMENT;
	}
	int list = request.action == LIST, policy = request.action > LIST;
	/* The real program would make the nodes for an administrator. */
	if (access("/dev/nvidiactl", F_OK) && !getenv(STATE_VARIABLE) && !(policy && is_privileged())) {
		puts("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.");
		return NO_DRIVER;
	}
	int status = nvmlInit_v2();
	if (status || (status = nvmlDeviceGetCount_v2(&count))) {
		printf("Failed to initialize NVML: %s\n", nvmlErrorString(status));
		return OTHER_ERROR;
	}
	if (!count) {
		puts("No devices were found");
		return NO_DEVICES;
	}
	if (request.action == PERSISTENCE)
		return set_persistence(&request, count);
	if (request.action == RESET)
		return reset(request.ids, count);
	if (policy)
		return compute_policy(&request, count);
	if (!list)
		print_header();
	for (unsigned i = 0; i < count; i++)
		status |= print_gpu(i, list);
	nvmlShutdown();
	return status;
}
