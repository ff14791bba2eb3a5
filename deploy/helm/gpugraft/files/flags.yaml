# Every flag of `gpugraft run`, for templates/checks.yaml. A test holds this to the program.
#
#   takes: its rule in templates/_rules.tpl
#   value: the chart value that sets it
#   fixed: the chart always sets it, so extraEnv cannot
node-name: {takes: name, fixed: true}
pod-uid: {takes: optionalName, fixed: true}
daemon-set: {takes: daemonSet, fixed: true}
driver-name: {takes: driver, value: driverName, fixed: true}
kubeconfig: {takes: text}
mode: {takes: mode, value: mode, fixed: true}
device-plugin-configs: {takes: optionalPath}
device-plugin-default-config: {takes: text}
mig-strategy: {takes: migStrategy, value: devicePlugin.migStrategy}
node-labels: {takes: bool, value: nodeLabels.enabled, fixed: true}
compute-domains-namespace: {takes: optionalName}
imex-host-socket: {takes: optionalPath, value: computeDomains.hostSocket}
host-root: {takes: path, fixed: true}
driver-root: {takes: optionalPath, value: node.driverRoot, fixed: true}
state-dir: {takes: path, value: node.stateDir, fixed: true}
nvml-timeout: {takes: timeout}
nvml-scan-interval: {takes: interval}
kubelet-dir: {takes: path, value: node.kubeletDir, fixed: true}
nri-socket: {takes: path, value: node.nriSocket, fixed: true}
cri-socket: {takes: optionalPath, value: node.criSocket, fixed: true}
nri-max-connect-wait: {takes: duration}
nri-stop-oversized: {takes: bool}
standby: {takes: bool, value: standby.enabled, fixed: true}
extended-resource-name: {takes: text, value: deviceClasses.extendedResourceName, fixed: true}
allowed-extra-devices: {takes: extraDevices, value: allowedExtraDevices}
vfio: {takes: bool, value: vfio.enabled, fixed: true}
vfio-rebind: {takes: bool, value: vfio.rebind, fixed: true}
power-allowed: {takes: powerFields, value: power.allowed}
power-min-watts: {takes: power, value: power.minWatts}
power-max-watts: {takes: power, value: power.maxWatts}
power-min-clock-mhz: {takes: power, value: power.minClockMHz}
power-max-clock-mhz: {takes: power, value: power.maxClockMHz}
block-toolkit: {takes: bool, value: toolkit.block, fixed: true}
toolkit-namespaces: {takes: namespaces, value: toolkit.exemptNamespaces}
refused-runtime-handlers: {takes: regexp}
run-dir: {takes: path}
helper: {takes: text}
mig-profiles: {takes: profiles, value: mig.profiles}
mig-layout: {takes: layout, value: mig.layouts}
mig-switch-mode: {takes: bool, value: mig.switchMode}
shares: {takes: shares, value: shares}
enforcement-action: {takes: enforcement, value: enforcement.action}
exclude-gpus: {takes: gpus, value: excludeGPUs}
health-checks: {takes: bool, value: health.enabled}
health-evict: {takes: bool, value: health.evict}
health-reset: {takes: bool, value: health.reset}
health-ignored-xids: {takes: xids, value: health.ignoredXIDs}
health-quiet-time: {takes: duration, value: health.quietTime}
health-max-pause: {takes: duration}
claim-status: {takes: bool, value: claimStatus.enabled}
audit-log: {takes: path, value: node.auditDir, fixed: true}
audit-max-file-size: {takes: fileSize, value: audit.maxFileSize, fixed: true}
audit-max-files: {takes: fileCount, value: audit.maxFiles, fixed: true}
audit-stdout: {takes: bool, value: audit.stdout, fixed: true}
http-address: {takes: address}
dcgm-names: {takes: bool, value: monitoring.dcgmNames}
log-format: {takes: logFormat, value: log.format, fixed: true}
log-level: {takes: logLevel, value: log.level, fixed: true}
