package config

import (
	"slices"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
)

func TestAPluginAnswersOnlyForItsOwnDrivers(t *testing.T) {
	mounting := func(name string, paths ...string) DaemonSet {
		ds := &appsv1.DaemonSet{}
		ds.Name = name
		for _, path := range paths {
			volume := corev1.Volume{VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/var/lib/kubelet/" + path}}}
			ds.Spec.Template.Spec.Volumes = append(ds.Spec.Template.Spec.Volumes, volume)
		}
		return DaemonSet{Manifest: ds}
	}
	in := &Input{
		Gate:       Gate{CSIDrivers: []string{"disk.example.com", "files.example.com"}},
		DaemonSets: []DaemonSet{mounting("agent", "pods"), mounting("disk", "plugins_registry", "plugins/disk.example.com"), mounting("files-csi-node")},
	}
	for i, want := range [][]string{nil, {"disk.example.com"}, {"files.example.com"}} {
		if got := in.DriversOf(in.DaemonSets[i]); !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", in.DaemonSets[i].Manifest.Name, got, want)
		}
	}
}

func TestAPluginAnswersForNoOtherTeamsDriver(t *testing.T) {
	plugin := DaemonSet{Manifest: &appsv1.DaemonSet{}}
	plugin.Manifest.Name = "csi"
	in := &Input{DaemonSets: []DaemonSet{plugin}, Gate: Gate{Rules: []Rule{
		{DaemonSets: []Key{plugin.Key()}, CSIDrivers: []string{"ours.example.com"}},
		{DaemonSets: []Key{plugin.Key(), {Namespace: "other", Name: "csi"}}, CSIDrivers: []string{"unclear.example.com"}},
		{CSIDrivers: []string{"theirs.example.com"}},
	}}}
	if got := in.DriversOf(plugin); !slices.Equal(got, []string{"ours.example.com"}) {
		t.Errorf("got %v", got)
	}
}
