// Package sim is a simulated NVIDIA driver: the libraries and programs of a
// driver root, the module's files in /proc and /sys, and a libnvidia-ml.so.1
// that go-nvml loads like the real one. It has MIG, settings, processes, health
// events, NVLink, and the daemons of MPS and IMEX. Its libcuda.so.1 runs only the self-test.
//
// MIG mode: An A100 only notes the mode as pending, and its activation status is RESET_REQUIRED. An
// H100 switches at once. The call answers IN_USE while there are instances; with processes it
// succeeds, and the activation status is IN_USE. A card that another process holds open cannot switch.
// See State, IsOpen.
//
// Instances: NVIDIA's profiles and placements, and split compute instances. IDs are reused, and /proc
// follows. All cards take turns at creating and destroying. In the lab, destroying a GPU instance
// takes 200 ms and creating one 50 ms. See AddPartition, Partitions, Wipe.
//
// Settings: the compute mode, the power limit, a locked clock, and nvidia-smi compute-policy. None of
// them slows anything. See Configure, SetPower, State.
//
// Processes: those with a CUDA context, and those that a test adds. Only the second kind keeps its
// compute instance from being destroyed. A context takes no memory by itself, and is busy for a second
// after each kernel. Power, temperature and clocks are made up. See AddProcess.
//
// Memory limits: From branch 615 a cgroup can have one, as with the module's backend for the misc
// controller. The simulated CUDA reads it under cgroup v2 alone.
//
// Health: XID and double-bit ECC events, the ECC counter, the state of the fabric, and from driver 565
// the recovery action. No row is ever remapped. See RaiseXID, RaiseECC, Lose, Reset.
//
// Resets: nvidia-smi --gpu-reset refuses a card that is open. It ends the faults, the instances and every
// setting, and on Hopper the MIG mode. That is the most that a real one may take, and has not been checked.
//
// VFIO: A card has an IOMMU group and can change drivers after EnableIOMMU, while a test runs ServePCI. The
// nodes under dev/vfio lead to no driver. The lab's guests can have the kernel's own VFIO instead.
//
// MPS: The daemon runs with -f, knows devices by their index, and from 555 takes -multiuser-server.
// Its server runs as the first client's user, and needs its device nodes. cuInit goes on without MPS
// if there is no daemon. It fails with 805 if the server cannot start or /dev/shm differs, and with
// 807 while another user is connected. Calls fail with 806 once the daemon has gone. A context that
// bypasses it fails with 46 in EXCLUSIVE_PROCESS mode. An allocation past the limit fails. See
// Daemons.
//
// IMEX: The daemon follows NVIDIA's guide, and has never been compared with the real one. A node can have
// one, of the module's version. It reads its config and its nodes file at its start, takes host names from
// 570.158.01, and resolves them anew on SIGUSR1, unless it has had one within 5 s. An import goes to the
// exporter's daemon over TCP, and fails unless both have the same nodes file and clique, and both processes
// the same lowest channel. A restart of either daemon ends it. There is no quorum and no encryption.
//
// NVML holds every card that it can open, and the module cannot be unloaded while NVML or CUDA is
// open. No kernel driver stands behind the device nodes, so opening one gives ENXIO if the device
// cgroup allows it, and EPERM if not. nvidia-smi lists the GPUs that give ENXIO. On a machine with an
// NVIDIA card, the nodes get another major number. A container sees a MIG device if it may open both
// of its capability nodes, or the monitor node. Only a privileged one, or a process on the node, may
// change a card. Every container has the simulated kernel at /dev/.simulated-nvidia.
//
// Loading the module, as a reboot does, forgets instances, switched modes, settings, processes and events.
//
// The library reads its state on every call. All files but the structs have key=value lines:
//
//	driver                  version, cuda, major, gpus (their number) and so on
//	gpuN                    uuid, pci, minor, name, memory, mig, profiles and so on;
//	                        a missing key makes its call answer NOT_SUPPORTED
//	cards/gpuN              all that has changed since Load: struct card of csrc/sim.h
//	cards/busy              when the module will have made and destroyed all that it was asked to
//	cards/limits/N.INODE    a cgroup's soft and hard limits on card N
//	contexts/N.SERIAL       struct context, locked by its process
//	faults/FUNCTION[.gpuN]  delay_ms, crash, error (a return code), times, after
//	daemons/ID              an MPS daemon, which locks ID.lock while it lives
//	imex/                   locked by the IMEX daemon, which has a socket there for CUDA
//	handles                 locked by each process that has the driver open
//	opened                  byte N is locked by each process that has card N open
//
// A fault's times limits it to the next N calls, and after lets a call change the card first. In place
// of a function, its file can name * for every NVML call but the wait for events, set-timeslice, gpu-reset,
// mps-daemon, mps-server, mps-limit, or context, whose error keeps a context out of NVML's lists.
//
// Writers lock the folder and replace a file whole. Readers take no lock, and no
// delay is slept under one. Only C code knows struct card: Kernel runs csrc/admin.c.
//
// The folder is named by $NVIDIA_SIM_STATE, or else is StateMount. The library also
// writes to the proc folder beside it, so the lab mounts all of Kernel.Root in every
// container. A program that changes its root must take that mount along.
package sim
