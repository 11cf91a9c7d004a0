package simulation

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

var update = flag.Bool("update", false, "rewrite the scripts' expected output")

// TestScripts runs each file under testdata. A line that starts with "> " is a command,
// the indented lines below it are what comes of it, and the rest is comment. "wait"
// shows the controller's events as time passes, and "skip" does not. "status" shows
// its conditions, and then the truth. The promises are checked throughout.
func TestScripts(t *testing.T) {
	paths, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(paths) == 0 {
		t.Fatalf("found no scripts: %v", err)
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			want, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			s := &script{}
			if w := inBubble(t, 0, func(w *world) { s.world = w; s.play(string(want)) }); w.broken != "" {
				t.Fatalf("%s\n%s", w.broken, w.traceText())
			}
			if *update {
				if err := os.WriteFile(path, []byte(s.out.String()), 0o600); err != nil {
					t.Fatal(err)
				}
			} else if diff := cmp.Diff(string(want), s.out.String()); diff != "" {
				t.Errorf("the results have changed (-want +got); if that is right, run with -update:\n%s", diff)
			}
		})
	}
}

type script struct {
	*world
	out strings.Builder
}

func (s *script) play(source string) {
	for text := range strings.Lines(source) {
		if !strings.HasPrefix(text, "  ") {
			s.out.WriteString(text)
		}
		if command, is := strings.CutPrefix(text, "> "); is && s.broken == "" {
			words := strings.Fields(command)
			s.run(words[0], words[1:])
		}
	}
}

func (s *script) printf(format string, args ...any) {
	s.out.WriteString("  " + s.readable(fmt.Sprintf(format, args...)) + "\n")
}

func (s *script) duration(text string) time.Duration {
	d, err := time.ParseDuration(text)
	if err != nil {
		s.breaks("script", "%v", err)
	}
	return d
}

func (s *script) number(text string) int64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		s.breaks("script", "%v", err)
	}
	return n
}

// nodeNames reads "a,b", or a count, which stands for n01, n02 and so on.
func nodeNames(text string) []string {
	total, err := strconv.Atoi(text)
	if err != nil {
		return strings.Split(text, ",")
	}
	all := make([]string, total)
	for i := range all {
		all[i] = fmt.Sprintf("n%02d", i+1)
	}
	return all
}

func (s *script) run(verb string, args []string) {
	switch verb {
	case "bare":
		s.builtin = false
	case "drivers":
		s.gate.CSIDrivers = []string{driver}
	case "timeout-opens":
		s.gate.OnTimeout, s.gate.ReadinessTimeout.Duration = config.TimeoutRemove, s.duration(args[0])
	case "rules":
		s.useRules()
		s.installPlugin()
		s.edit()
	case "regate":
		s.setRegate(args)
	case "bypass":
		s.bypass(s.duration(args[0]))
	case "join":
		s.joinNodes(nodeNames(args[0]), args[1:])
	case "node":
		for _, name := range nodeNames(args[0]) {
			s.changeNode(s.node(name), args[1:])
		}
	case "apply":
		s.applyManifest(args[0], args[1], args[2:])
	case "staging":
		s.stage(s.sets[0], strings.Join(args, " "))
		s.sets[0].render()
		s.edit()
	case "approve-old":
		s.annotate(s.sets[0], names.Request, plan.Request{Verb: plan.Approve, Revision: s.sets[0].revisionNamed(args[0]), Step: plan.StepName(args[1]), ID: "old"}.String())
	case "pods":
		s.printPods()
	case "fault":
		s.startFault(args[0], s.duration(args[1]))
	case "crash", "crash-loop", "blip", "evict":
		s.harmPod(verb, s.sets[0].pods[args[0]][0])
	case "unpublish":
		s.sets[0].flaws[args[0]] = missing
	case "quota":
		s.sets[0].quota.hard, s.sets[0].quota.wasSet = s.number(args[0]), true
	case "rollout":
		s.steer(args[0], strings.Join(args[1:], ""))
	case "kill-controller":
		s.stopController()
		s.startController()
	case "skip", "wait":
		from := len(s.trace)
		if s.pass(s.duration(args[0])); verb == "wait" {
			s.printEvents(s.trace[from:])
		}
		s.checkPrompt()
	case "status":
		s.printStatus()
	default:
		s.breaks("script", "unknown command %q", verb)
	}
}

func (s *script) setRegate(options []string) {
	s.gate.Regate, s.regateEditedAt = config.Regate{MaxNodes: intstr.FromString("10%")}, time.Now()
	for _, option := range options {
		switch key, value, _ := strings.Cut(option, "="); key {
		case "off":
		case "afterReboot":
			s.gate.Regate.AfterReboot = true
		case "afterUnready":
			s.gate.Regate.AfterUnready.Duration = s.duration(value)
		case "maxNodes":
			s.gate.Regate.MaxNodes = intstr.Parse(value)
		default:
			s.breaks("script", "unknown option %q", option)
		}
	}
	s.edit()
}

func (s *script) joinNodes(names, options []string) {
	var taints []corev1.Taint
	if slices.Contains(options, "gated") {
		taints = append(taints, s.gate.Taint)
	}
	if slices.Contains(options, "unlabelled") {
		taints = append(taints, uninitialized)
	}
	m := healthyMachine()
	if slices.Contains(options, "other-pool") {
		m.pool = "b"
	}
	for _, option := range options {
		if zone, is := strings.CutPrefix(option, "zone="); is {
			m.zone = zone
		}
	}
	m.arm = slices.Contains(options, "arm")
	for _, name := range names {
		n := s.join(name, m, taints...)
		s.setDead(n, false)
		s.changeNode(n, options)
	}
}

func (s *script) changeNode(n *node, options []string) {
	for _, option := range options {
		switch key, value, _ := strings.Cut(option, "="); key {
		case "gated", "other-pool", "unlabelled", "zone", "arm":
		case "pull":
			n.pull = s.duration(value)
		case "pod-limit":
			n.podLimit = true
		case "no-registry":
			n.noRegistry = true
		case "labelled":
			s.label(n)
		case "reboots":
			s.reboot(n, s.duration(value))
		case "gpu", "no-gpu":
			s.setGPU(n, key == "gpu")
		case "plugin", "no-plugin":
			n.plugin.broken = key == "no-plugin"
		case "opened-by-hand":
			s.openByHand(n)
		case "dedicated", "undedicated":
			s.setTaint(n, dedicated, key == "dedicated")
		case "dead", "alive":
			s.setDead(n, key == "dead")
		case "bad", "sick":
			n.bad, n.sick = true, key == "sick"
		case "repaired":
			n.machine = healthyMachine()
		case "no-network":
			n.noNetwork = true
			s.setTaints(n, n.without())
		case "leaves":
			s.leave(n)
		case "preempts":
			n.preempts = s.duration(value)
		case "warm-up":
			n.warmUp = s.duration(value)
		case "crashes-after":
			n.crashesAfter = s.duration(value)
		case "wears-out":
			n.wearsOut = s.duration(value)
		case "stuck":
			n.stuck = true
		case "odd":
			n.odd = true
		case "room":
			n.room = s.number(value)
		case "start":
			n.start = s.duration(value)
		case "stop":
			n.stop = s.duration(value)
		case "clock":
			n.skew = s.duration(value)
		default:
			s.breaks("script", "unknown option %q", option)
		}
	}
	s.nodeChanged(n)
}

// applyManifest keeps the strategy and the settings that it is not given.
func (s *script) applyManifest(name, image string, options []string) {
	set := s.set(name)
	if set == nil {
		set = s.addSet(name)
	}
	set.release = release{image: image, cpu: 500}
	r := &set.rollout
	for _, option := range options {
		switch key, value, _ := strings.Cut(option, "="); key {
		case string(crashes), string(late), string(fades), string(picky), string(missing), string(noDriver), string(refused), string(rejected), string(leaks), string(leaksUnderLoad):
			set.flaws[image] = flaw(key)
		case "tolerant":
			set.tolerates = true
		case "critical":
			set.critical = true
		case "pool":
			set.pool = value
		case "cpu":
			set.cpu = s.number(value)
		case "OnDelete":
			set.onDelete = true
		case "maxSurge", "maxUnavailable":
			set.surge, set.budget, set.onDelete = key == "maxSurge", intstr.Parse(value), false
		case "minReady":
			set.minReady = s.duration(value)
		case "canaryNodes":
			r.CanaryNodes = intstr.Parse(value)
		case "canarySoak":
			r.CanarySoak.Duration = s.duration(value)
		case "progressDeadline":
			r.ProgressDeadline.Duration = s.duration(value)
		case "maxFailed":
			r.MaxFailed = intstr.Parse(value)
		case "watch":
			r.Watch.Duration = s.duration(value)
		case "onFailure":
			r.OnFailure = config.OnFailure(value)
		case "surgeFallback":
			r.SurgeFallback = config.SurgeFallback(value)
		case "paused":
			r.Paused = value == "true"
		default:
			s.breaks("script", "unknown option %q", option)
		}
	}
	set.render()
	if s.controller == nil {
		s.startController()
	}
	s.edit()
}

func (s *script) startFault(kind string, d time.Duration) {
	until := map[string]*time.Time{
		"outage": &s.faults.outage, "admission": &s.faults.admission, "registry": &s.faults.registry,
		"deletes": &s.faults.deletes, "updates": &s.faults.updates, "ungates": &s.faults.ungates, "disowns": &s.faults.disowns,
		"daemonsets": &s.faults.daemonSets, "slow-requests": &s.faults.slowRequests, "slow-builtin": &s.faults.slowBuiltin,
		"monitor": &s.faults.monitor, "false-alarm": &s.faults.falseAlarm, "credentials": &s.faults.credentials,
	}[kind]
	*until = time.Now().Add(d)
	s.tendAll()
}

func (s *script) harmPod(verb string, p *pod) {
	switch verb {
	case "crash":
		p.crashedUntil = time.Now().Add(time.Second)
	case "crash-loop":
		p.crashedUntil = time.Now().Add(24 * time.Hour)
	case "blip":
		p.unreadyUntil = time.Now().Add(5 * time.Second)
	default:
		p.set.meddledAt = time.Now()
		s.report(p, s.node(p.node), failed)
	}
	s.tendSoon(p)
}

func (s *script) steer(verb, argument string) {
	switch set := s.sets[0]; verb {
	case "restart":
		s.restartPods(set)
	case "pause", "unpause":
		s.annotate(set, names.Paused, strconv.FormatBool(verb == "pause"))
	default:
		s.command(set, plan.Verb(verb), argument)
	}
}

func (s *script) printEvents(trace []line) {
	for _, l := range trace {
		if l.told && !strings.Contains(l.text(), ": "+string(daemon.NodesSkipped)+": ") {
			s.printf("%8s  %s", l.at.Truncate(time.Second), l.text())
		}
	}
}

// printPods shows which nodes have each image.
func (s *script) printPods() {
	nodes := map[string][]string{}
	for _, n := range s.nodes {
		for _, p := range s.sets[0].pods[n.Name] {
			nodes[image(p.Pod)] = append(nodes[image(p.Pod)], n.Name)
		}
	}
	for _, p := range s.pullers {
		nodes["pulling "+image(p.Pod)] = append(nodes["pulling "+image(p.Pod)], nodeOf(p.Pod))
	}
	for _, kind := range slices.Sorted(maps.Keys(nodes)) {
		s.printf("%s: %s", kind, strings.Join(nodes[kind], " "))
	}
}

func (s *script) printStatus() {
	for _, set := range s.sets {
		phase, message := s.phase(set)
		s.printf("%s: %s: %s", set.name, phase, message)
		if skipped := daemon.Condition(s.stored(set), daemon.NodesSkipped); skipped.Status == corev1.ConditionTrue {
			s.printf("%s: skipped %s", set.name, skipped.Message)
		}
		census := map[string]int{}
		for _, n := range s.nodes {
			for _, p := range set.pods[n.Name] {
				census[image(p.Pod)+map[bool]string{true: "", false: " not Ready"}[p.serving()]]++
			}
		}
		var parts []string
		for _, kind := range slices.Sorted(maps.Keys(census)) {
			parts = append(parts, fmt.Sprint(census[kind], " ", kind))
		}
		s.printf("%s: pods: %s; nodes that have lost a Ready pod since the last status: %d", set.name, strings.Join(parts, ", "), set.lost.Len())
		set.lost.Clear()
	}
	for _, n := range s.nodes {
		if n.has(s.gate.Taint.Key) {
			s.printf("%s is gated", n.Name)
		}
	}
}
