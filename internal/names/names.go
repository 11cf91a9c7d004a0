// Package names holds the names that the controller stores in a cluster. Each
// is part of the stored format, and keeps its meaning in every release.
package names

// Program is the binary, its field manager, its event source and the default ConfigMap.
const Program = "ds-readiness-controller"

// Prefix starts each of our labels and annotations.
const Prefix = "dsreadiness.io/"

// Labels.
const (
	// Managed is "true" on the DaemonSets that we own and on their holders.
	Managed = Prefix + "managed"
	// Revision, on a pod, is the ID of the template that it runs.
	Revision = Prefix + "revision"
	// PrePull, on a pod that only pulls images, is the ID of the template that has them.
	PrePull = Prefix + "pre-pull"
)

// Annotations on a pod.
const (
	// Origin says, as JSON, why we created the pod and what it replaced.
	Origin = Prefix + "origin"
	// Offered is "true" once we have left the pod for the built-in controller to adopt.
	Offered = Prefix + "offered"
)

// Annotations on a DaemonSet.
const (
	// Owner is the NAMESPACE/NAME of the ConfigMap that decides.
	Owner = Prefix + "configmap"
	// StoredRevision is the ID of the template that we last stored.
	StoredRevision = Prefix + "stored-revision"
	// Strategy is the manifest's updateStrategy as JSON, for release to give back.
	Strategy = Prefix + "update-strategy"
	// AddedToleration is the key of the toleration that we put last in the stored template.
	AddedToleration = Prefix + "added-toleration"
	// ManifestKeys lists the labels and annotations that came from the manifest.
	ManifestKeys = Prefix + "manifest-keys"
	// Paused is "true" between `rollout pause` and `rollout resume`.
	Paused = Prefix + "paused"
	// Request is VERB:REVISION or VERB:REVISION:ARGUMENT:ID, from a rollout subcommand. We remove it once it is acted on.
	Request = Prefix + "request"
	// Released is the UID of the ConfigMap from which `release` took the DaemonSet.
	Released = Prefix + "released"
)

// Annotations on a Node.
const (
	// BootID is the boot in which the node last passed the gate.
	BootID = Prefix + "boot-id"
	// RemovedTaint is the KEY=VALUE of the gate that was last removed, which is the one to put back.
	RemovedTaint = Prefix + "removed-taint"
	// Regated is Reboot or Unready while the node has a gate that we put back.
	Regated = Prefix + "regated"
	// RegateSuspended is "true" from when a person opens the node until its required pods are Ready.
	RegateSuspended = Prefix + "regate-suspended"
)

// BypassUntil is the annotation on the state's ConfigMap that says when `gate bypass` ends.
const BypassUntil = Prefix + "bypass-until"

// RestartedAt is the annotation that `kubectl rollout restart` puts on a pod template.
const RestartedAt = "kubectl.kubernetes.io/restartedAt"

// Events on a Node.
const (
	EventOpened         = "GateOpened"
	EventPodRefused     = "PodRefused"
	EventRemovalRefused = "GateRemovalRefused"
	// DaemonSet, on such an event, is the NAMESPACE/NAME that it is about.
	DaemonSet = Prefix + "daemonset"
)

// SchedulingGate keeps a new pod off its node until the old one is gone.
const SchedulingGate = Prefix + "wait-for-old-pod"

// State is the ConfigMap that holds what must outlive a restart.
func State(configMap string) string { return configMap + "-state" }

// Parameters is the ConfigMap that the admission policies read.
func Parameters(configMap string) string { return configMap + "-policy" }

// Keys of that ConfigMap.
const (
	ParameterTolerationKeys = "tolerationKeys"
	ParameterTaintKey       = "taintKey"
)

// Holder is the PodTemplate that controls a DaemonSet's held pods.
func Holder(daemonSet string) string {
	const suffix, longest = "-held", 253
	if len(daemonSet)+len(suffix) > longest {
		return daemonSet
	}
	return daemonSet + suffix
}
