# The data of the built-in model, as a mix: see docs/mixing.md. Paths are under $DETECTRON2_DATASETS.
# Which scenes have none of a class that their dataset does not label is model-labelled, from thumbnails.
efpn_mix: 1
classes: [airplane, ship, storage-tank, baseball-diamond, tennis-court, basketball-court, ground-track-field, harbor, bridge, vehicle]
rename:
  small-vehicle: vehicle
  large-vehicle: vehicle
  aircraft: airplane
  oiltank: storage-tank
  playground: ground-track-field
  # yolo-obb has DOTA's class numbers, and no names
  class_0: airplane
  class_1: ship
  class_3: baseball-diamond
  class_4: tennis-court
  class_5: basketball-court
  class_7: harbor
  class_10: vehicle

train:
  - dataset: nwpu_train
    shift: [0.9, 0.1]
    weight: 52
    zoom: [0.5, 1.7]

  - dataset: DIOR  # towns
    scenes: ["13175", "15413", "15656", "19554", "20169", "20267", "20332", "20651", "21136", "21766", "23265"]
    labels: [vehicle, airplane, ship, storage-tank, harbor, bridge, ground-track-field]
    shift: &dior_shift [1.1, 1.0]
    weight: 14
    zoom: [0.8, 1.6]
  - dataset: DIOR  # airports and a quay
    scenes: ["12652", "19665", "19773", "22155"]
    labels: [vehicle, baseball-diamond, tennis-court, basketball-court, ground-track-field, bridge]
    shift: *dior_shift
    weight: 4
    zoom: [0.8, 1.6]
  - dataset: DIOR  # marinas. Its other harbors are single berths, which NWPU would not call harbors
    scenes: ["00090", "10402", "12235", "12588", "12972", "16253", "17666", "19960"]
    labels: [harbor, airplane, baseball-diamond, basketball-court, ground-track-field]
    labels_where_present: vehicle
    shift: *dior_shift
    weight: 2
    zoom: [0.35, 1.2]
  - dataset: DIOR  # cities and country from so high that only stadiums show
    scenes: ["08804", "11986", "13334", "14160", "15829", "17460", "18481", "19251", "20230", "20344", "21921", "22054",
             "01741", "08006", "09220", "11976", "16698", "16771", "18991", "19078", "20134", "21240", "22405", "23412"]
    labels: [ground-track-field, airplane, ship, baseball-diamond, harbor]
    shift: *dior_shift
    weight: 2
    zoom: [0.9, 2.5]

  - dataset: HRSC
    labels: [ship, airplane, baseball-diamond, ground-track-field, bridge]
    weight: 18
    zoom: [0.5, 1.5]

  - dataset: DOTA  # bus depots
    except: P0706
    labels: all
    weight: 4
    zoom: [0.3, 1.3]
  - dataset: dota-tiles  # a car park
    scenes: P1478*
    hold_out: train
    labels: all
    weight: 2
    zoom: [0.35, 1.5]
  - dataset: DOTA  # a marina, whose cars are not labelled
    scenes: P0706
    hold_out: train
    labels: &marina [ship, airplane, storage-tank, baseball-diamond, tennis-court, basketball-court, ground-track-field, bridge]
    weight: 4
    zoom: [0.6, 1.7]
  - dataset: yolo-obb  # another
    scenes: P0861*
    hold_out: train
    labels: *marina
    weight: 3
    zoom: [0.5, 1.5]
  - dataset: dota-tiles  # sports grounds
    scenes: P0770*
    labels: &no_vehicles [airplane, ship, storage-tank, baseball-diamond, tennis-court, basketball-court, ground-track-field, harbor, bridge]
    weight: 1
    zoom: [0.6, 2]
  - dataset: yolo-obb
    except: P0861*
    labels: *no_vehicles
    weight: 1
    zoom: [0.25, 1]

  - dataset: rsod_train
    labels: &rsod [airplane, ship, storage-tank, baseball-diamond, tennis-court, ground-track-field, harbor]
    weight: 9
    zoom: [0.5, 1.6]

  - dataset: empty-ground
    scenes: ["?0??", "?1??"]
    labels: all
    weight: 5
    zoom: [0.5, 3]

val:
  - dataset: nwpu_val
    labels_where_present: [vehicle, ship]
  - dataset: DIOR
    labels: []
    labels_where_present: vehicle
  - dataset: HRSC
  - dataset: dota-tiles
    scenes: P1478*
    hold_out: val
  - dataset: yolo-obb:train
    scenes: P0861*
    hold_out: val
    labels: *marina
  - dataset: rsod_val
    labels: *rsod
  - dataset: empty-ground
    scenes: "?2?1"
    labels: all

test:
  - dataset: DOTA:val
  - dataset: DOTA:train
    scenes: P0706
    hold_out: val
    labels: ship
  - dataset: rsod_test
    labels: [airplane, storage-tank]
  - dataset: empty-ground
    scenes: ["?2?6", "?3??"]
    labels: all
