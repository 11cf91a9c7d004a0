package config_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

const mixedFleet = `
gate:
  rules:
    - daemonSets: [kube-system/aws-node, kube-system/aws-node]
    - nodes: "pool in (tpu, gpu), !spot"
      anyOf: [csi, gpu/csi]
      conditions: [GPUHealthy = true, KernelDeadlock!=True]
      resources: [nvidia.com/gpu]
      readinessTimeout: 30m
  regate: {afterUnready: 2m}
`

func TestRules(t *testing.T) {
	in := mustParse(t, files{"a": agent, "b": csi, "config.yaml": mixedFleet})
	got := []string{
		string(patch.JSON(in.Gate.Rules)), string(patch.JSON(in.Gate.Regate)),
		fmt.Sprint(in.DaemonSets[0].Required, in.DaemonSets[1].Required), fmt.Sprint(in.Foreign()),
		fmt.Sprint(in.Gate.Regate.Limit(3), in.Gate.Regate.Limit(29)),
	}
	want := []string{
		`[{"daemonSets":["kube-system/aws-node"]},{"nodes":"pool in (gpu,tpu),!spot","anyOf":["home/csi","gpu/csi"],` +
			`"conditions":["GPUHealthy=True","KernelDeadlock!=True"],"resources":["nvidia.com/gpu"],"readinessTimeout":"30m0s"}]`,
		`{"afterUnready":"2m0s","maxNodes":"10%"}`,
		"true false", "[gpu/csi kube-system/aws-node]", "1 2",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestATagIsAcceptedWithoutRules(t *testing.T) {
	for _, settings := range []string{"gate: {onTimeout: ! remove}", "gate: {onTimeout: ! remove, rules: []}"} {
		if got := mustParse(t, files{"a": agent, "config.yaml": settings}).Gate.OnTimeout; got != config.TimeoutRemove {
			t.Errorf("%s: onTimeout is %q", settings, got)
		}
	}
}

func TestAnExclamationMarkThatIsNoTag(t *testing.T) {
	for _, settings := range []string{
		"gate: {rules: [{resources: [cpu], nodes: '! spot'}]} # mind the ! here!",
		"gate: {rules: [{resources: [cpu], nodes: !!str '!spot'}]}",
		"gate: {rules: [{resources: [cpu], nodes: !<tag:yaml.org,2002:str> '!spot'}]}",
		"gate: {rules: [{resources: [cpu], nodes: !!binary IXNwb3Q=}]}",
		"gate:\n  rules:\n  - resources: [cpu]\n    nodes: >\n      ! spot",
		`{"gate": {"rules": [{"resources": ["\u0063pu"], "nodes": "! spot"}]}}`,
	} {
		in := mustParse(t, files{"a": agent, "config.yaml": settings})
		if diff := cmp.Diff(`[{"nodes":"!spot","resources":["cpu"]}]`, string(patch.JSON(in.Gate.Rules))); diff != "" {
			t.Errorf("%s (-want +got):\n%s", settings, diff)
		}
	}
}

func TestWhatTheGateLosesMustBeMeant(t *testing.T) {
	const rule, ownKey = "gate: {rules: [{daemonSets: [home/csi]}]}", "gate: {taint: 'example.com/own:NoSchedule'}"
	both := func(settings string) files { return files{"a": agent, "b": csi, "config.yaml": settings} }
	tainted := []*corev1.Node{{}, {Spec: corev1.NodeSpec{Taints: []corev1.Taint{{Key: "example.com/own"}}}}}
	for name, c := range map[string]struct {
		last, next files
		nodes      []*corev1.Node
		refusal    string
	}{
		"the settings, with rules":       {both(rule), files{"a": agent, "b": csi}, nil, "no longer sets gate.rules"},
		"a file cut short":               {both(rule), both("gate:\n  rules:"), nil, "no longer sets gate.rules"},
		"the rules, on purpose":          {both(rule), both("gate: {rules: []}"), nil, ""},
		"a manifest that a rule names":   {both(rule), settings(rule), nil, "take it out of the rules"},
		"the same, with gate.require":    {both(rule), settings("gate: {require: [agent], rules: [{daemonSets: [home/csi]}]}"), nil, "take it out of the rules"},
		"a manifest, and its rule":       {both(rule), settings("gate: {rules: []}"), nil, ""},
		"every manifest":                 {settings(rule), files{"config.yaml": rule}, nil, "release` first"},
		"the key, while a node has it":   {both(ownKey), both(""), tainted, "no longer sets gate.taint"},
		"the key, while no node has it":  {both(ownKey), both(""), tainted[:1], ""},
		"the key, for one that is named": {both(ownKey), both("gate: {taint: 'agent.datadoghq.com/not-ready:NoSchedule'}"), tainted, ""},
	} {
		last, next := mustParse(t, c.last), mustParse(t, c.next)
		err := config.CheckChange(last, next)
		if err == nil {
			err = config.CheckTaint(last, next, c.nodes)
		}
		if (err != nil) != (c.refusal != "") || !strings.Contains(fmt.Sprint(err), c.refusal) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
