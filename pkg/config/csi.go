package config

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// IsCSIPlugin reports whether the DaemonSet is a CSI node plugin: it mounts the
// kubelet's plugins_registry folder, or has "csi" as a part of its name.
func (d DaemonSet) IsCSIPlugin() bool {
	return d.mentions("plugins_registry") || slices.Contains(strings.Split(d.Manifest.Name, "-"), "csi")
}

// mentions reports whether a host path, an argument or an environment variable of the pod has the text.
func (d DaemonSet) mentions(text string) bool {
	spec := &d.Manifest.Spec.Template.Spec
	has := func(value string) bool { return strings.Contains(value, text) }
	return slices.ContainsFunc(spec.Volumes, func(v corev1.Volume) bool { return v.HostPath != nil && has(v.HostPath.Path) }) ||
		slices.ContainsFunc(spec.Containers, func(c corev1.Container) bool {
			return slices.ContainsFunc(c.Args, has) || slices.ContainsFunc(c.Env, func(e corev1.EnvVar) bool { return has(e.Value) })
		})
}

// DriversOf lists those of the gate's CSI drivers that a DaemonSet's pods register.
// No API says which they are. A plugin's manifest mostly names its driver, in the
// path of its socket. One that names none is taken to register all that no other plugin
// names, among gate.csiDrivers and those of rules that name the DaemonSet and no other team's.
func (in *Input) DriversOf(ds DaemonSet) []string {
	all := in.Gate.Drivers()
	if len(all) == 0 || !ds.IsCSIPlugin() {
		return nil
	}
	if slices.ContainsFunc(all, ds.mentions) {
		return slices.DeleteFunc(all, func(driver string) bool { return !ds.mentions(driver) })
	}
	foreign := in.Foreign()
	ownRules := slices.DeleteFunc(slices.Clone(in.Gate.Rules), func(r Rule) bool { return !r.names(ds.Key()) || slices.ContainsFunc(foreign, r.names) })
	return slices.DeleteFunc(driversOf(in.Gate.CSIDrivers, ownRules), func(driver string) bool {
		return slices.ContainsFunc(in.DaemonSets, func(other DaemonSet) bool { return other.IsCSIPlugin() && other.mentions(driver) })
	})
}
