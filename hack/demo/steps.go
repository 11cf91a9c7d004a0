package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

const (
	agent4 = "example.com/agent:4"
	leaky  = "example.com/agent:5-leaky"
)

// monitor stands for a team's monitoring. It objects once a leaky Agent runs on more than one node.
func (d *demo) monitor(w http.ResponseWriter, _ *http.Request) {
	if serving, _ := d.Serving("agent", leaky); serving > 1 {
		http.Error(w, "the Agent's memory keeps growing", http.StatusPreconditionFailed)
	}
}

func (d *demo) zoneByZone() {
	say("Agent 4 goes zone by zone. Each zone soaks and passes a check, and a person approves it.")
	for node, zone := range map[string]string{"node-1": "a", "node-2": "a", "node-3": "b", "node-4": "b", "node-5": "c", "gpu-3": "c"} {
		d.ChangeNode(node, tc.Labelled(corev1.LabelTopologyZone, zone))
	}
	monitor := httptest.NewServer(http.HandlerFunc(d.monitor))
	d.T.Cleanup(monitor.Close)
	d.files["config.yaml"] += fmt.Sprintf(`daemonSets:
  agent:
    rollout:
      steps: [{by: topology.kubernetes.io/zone, soak: 2s, approve: true}]
      checks: [{name: memory, interval: 1s, http: {url: %q}}]
`, monitor.URL)
	d.edit("agent.yaml", agent2, agent4)
	d.ConfigureFiles(d.files)
	var updated []string
	for i, zone := range [][]string{{"node-1", "node-2"}, {"node-3", "node-4"}, {"gpu-3", "node-5"}} {
		d.showUntil(d.statusSays(fmt.Sprintf("--step 1/%c`", 'a'+i)))
		updated = append(updated, zone...)
		d.Must(d.onlyOn(agent4, updated))
		if i == 0 {
			d.run("status")
		}
		d.run("rollout", "approve")
	}
	d.run("rollout", "status")
}

func (d *demo) failingCheck() {
	say("Agent 5 is Ready, and leaks memory. The check fails in the first zone, and no other zone gets it.")
	d.Promises.Faulty(leaky)
	d.edit("agent.yaml", agent4, leaky)
	d.ConfigureFiles(d.files)
	d.showUntil(func() error {
		d.Must(d.onlyWithin(leaky, []string{"node-1", "node-2"}))
		return d.statusSays("back at revision", "failed the check memory in step 1/a")()
	})
	d.Must(d.onlyOn(leaky, nil))
	d.run("status")
}

func (d *demo) statusSays(parts ...string) func() error {
	return func() error {
		text, err := d.Command(d.binary, "status").Output()
		if err != nil {
			return err
		}
		return tc.Want(!slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(string(text), part) }), "status says:\n%s", text)
	}
}

// onlyWithin fails if an Agent with the image is on any other node.
func (d *demo) onlyWithin(image string, nodes []string) error {
	for _, pod := range d.CachedPods("agent") {
		if tc.Image(pod) == image && pod.DeletionTimestamp == nil && !slices.Contains(nodes, tc.NodeOf(pod)) {
			return fmt.Errorf("%s is on %s", image, tc.NodeOf(pod))
		}
	}
	return nil
}

// onlyOn also fails unless it serves on each of the nodes.
func (d *demo) onlyOn(image string, nodes []string) error {
	d.CatchUp()
	if serving, _ := d.Serving("agent", image); serving != len(nodes) {
		return fmt.Errorf("%s serves on %d nodes, and should on %v", image, serving, nodes)
	}
	return d.onlyWithin(image, nodes)
}
